"""What runs around mixlab. The package carries it as `_infra`, for `mixlab infra`."""
