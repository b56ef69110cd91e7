"""Tuning in rounds: which candidates to try next, and the runs that this takes."""
