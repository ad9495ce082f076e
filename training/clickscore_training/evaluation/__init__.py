"""A model's predictions on held-out rows, and their metrics."""
