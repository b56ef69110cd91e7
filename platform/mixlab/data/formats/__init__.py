"""One reader for each file format, and the detection that chooses among them."""
