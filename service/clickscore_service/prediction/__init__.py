"""Answering a request, whatever its transport."""
