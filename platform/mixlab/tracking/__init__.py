"""Log studies and their runs to MLflow."""
