"""Tests through the commands, HTTP and the Python API, on real processes and trained models."""
