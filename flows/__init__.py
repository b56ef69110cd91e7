"""Prefect flows, and the processes that run them."""
