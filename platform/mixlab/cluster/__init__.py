"""Run arbitrary functions on Ray, and manage the processes around it."""
