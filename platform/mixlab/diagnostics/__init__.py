"""Checks for a new GPU or cluster. They need no service, and a CPU can rehearse them."""
