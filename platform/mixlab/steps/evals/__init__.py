"""The steps that build tasks and evaluate models on them."""
