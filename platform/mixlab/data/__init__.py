"""The data pipeline: read, clean, transform, tokenize and pack text into training batches."""
