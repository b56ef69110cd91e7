"""The HTTP API, the `mixlab serve` process that hosts it, and its client."""
