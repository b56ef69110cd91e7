"""Training data attribution with EK-FAC influence functions, and gradient and BM25 baselines."""
