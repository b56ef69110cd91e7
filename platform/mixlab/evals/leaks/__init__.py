"""Contamination checks, which find the held-out text and task items that occur in training text.

The text to be scored is indexed, and the training text is streamed past the index. Memory therefore
grows with the scored text, and time with the training text.
"""
