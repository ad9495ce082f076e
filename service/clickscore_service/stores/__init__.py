"""Where entities' records are kept: Redis, or tables held in the process."""
