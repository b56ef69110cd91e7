"""The executor that runs every step, and the commands that use it without any service."""
