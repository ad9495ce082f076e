"""Users' files and values: reading them, and joining a log to its entity tables."""
