"""The client of the HTTP API, through which commands read a server's studies and models."""
