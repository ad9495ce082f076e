"""Tests that start no process and train no model. `make quick` runs them."""
