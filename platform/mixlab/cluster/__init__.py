"""Ray, and the processes around it. Nothing here knows what the work is."""
