"""Following the repository: loading, checking and swapping versions."""
