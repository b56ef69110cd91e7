"""Writes new study files from a recorded study: with its winners, or to confirm a mixture."""
