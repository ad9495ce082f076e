"""Users' tables: finding, reading and writing them, and joining a log to its entity tables."""
