"""The study file: parsing it, validating its settings, and expanding it into arms."""
