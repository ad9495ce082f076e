"""The feature store in Redis: one server, a Sentinel group or a cluster."""
