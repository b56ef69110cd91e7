"""Read documents from a source's files, in any supported format."""
