"""Streams documents out of a source's files, whatever form they have."""
