"""Walking a request through look-up and the model, on time."""
