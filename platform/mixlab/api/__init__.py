"""The HTTP API, and the `mixlab serve` process that hosts it."""
