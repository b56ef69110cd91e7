"""What runs around mixlab. It is not part of the package."""
