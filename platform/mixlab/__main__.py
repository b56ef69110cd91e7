"""Runs the command line for `python -m mixlab`."""

from mixlab.cli.main import main

if __name__ == "__main__":  # The server's worker processes import this file too.
    main()
