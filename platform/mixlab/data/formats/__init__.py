"""The readers of each file format, and the detection that chooses among them."""
