"""The `mixlab` command line, built with Typer."""
