"""What tests share, and the benchmarks with them: processes, a load generator and synthetic data."""
