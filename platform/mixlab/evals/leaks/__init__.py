"""Finds the held-out text and the task items that training text repeats.

What is to be scored is indexed, and the training text streams past the index. So memory follows
the former, and time the latter.
"""
