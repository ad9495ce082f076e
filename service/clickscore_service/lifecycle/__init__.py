"""A version's life in a server: polling the repository, loading, routing requests to it, and unloading."""
