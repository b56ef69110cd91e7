"""Runs steps in the calling process, without any service."""
