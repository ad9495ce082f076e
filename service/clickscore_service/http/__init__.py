"""The HTTP transport: connections, routes and error replies."""
