"""Renders a study's results as HTML, tables and plots."""
