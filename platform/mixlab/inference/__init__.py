"""Runs a trained model: the KV cache, prefill and decoding."""
