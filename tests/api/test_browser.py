"""A person's way through both UIs in headless Chromium, on a server that starts all its own."""
