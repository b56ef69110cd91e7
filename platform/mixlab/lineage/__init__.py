"""Records studies, runs and artifacts in a SQL database, and reads them back."""
