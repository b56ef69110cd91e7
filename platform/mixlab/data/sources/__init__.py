"""Find a source's files on disk, in S3, on the Hugging Face Hub or among the built-in sources."""
