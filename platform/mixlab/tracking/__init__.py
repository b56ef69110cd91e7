"""Logs studies and their runs to MLflow."""
