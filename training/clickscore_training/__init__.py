"""Training: a click log in, a published bundle out. Needs the `train` extra."""
