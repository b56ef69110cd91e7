"""The decoder, its sizes and its attention layouts."""
