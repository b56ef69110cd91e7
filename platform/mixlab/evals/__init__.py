"""Evaluation of a language model: bits per byte, tasks, their metrics, and contamination checks."""
