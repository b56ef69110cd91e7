"""Deployment files and local test services. The package ships them as `_infra`."""
