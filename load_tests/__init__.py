"""Benchmarks, simulations and soak tests. Everything listens on loopback and is bounded in time."""
