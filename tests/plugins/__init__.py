"""Plug-ins that prove the seams. Each imports only from `mixlab.plugins` and other libraries."""
