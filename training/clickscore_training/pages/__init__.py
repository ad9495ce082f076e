"""Self-contained HTML pages: one for each bundle, and one for a comparison."""
