"""Reads and checks a study file, and expands it into arms."""
