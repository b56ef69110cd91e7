"""Scaling laws, their predictions, and how a ladder's effects move with compute."""
