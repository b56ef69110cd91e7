"""Shows the trials of a search or a grid, as ranked tables and as plots."""
