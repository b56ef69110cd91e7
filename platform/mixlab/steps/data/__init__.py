"""The steps that turn a source's files into rows of tokens."""
