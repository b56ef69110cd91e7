"""Span attention and the chunked loss. This package needs only torch and NumPy."""

from mixlab.kernels.attention import span_attention
from mixlab.kernels.spans import Spans

__all__ = ["Spans", "span_attention"]
