"""Stored model versions: their format, the repository that holds them, and running their graphs."""
