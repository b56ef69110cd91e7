"""Fits scores to the data mixtures that were tried, and proposes a mixture."""
