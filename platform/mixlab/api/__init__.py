"""The HTTP API, the server around it, and its client."""
