"""The steps that produce a model by training, importing or merging."""
