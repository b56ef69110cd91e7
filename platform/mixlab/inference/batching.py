"""Groups sequences into batches whose size suits the device and its free memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from mixlab.inference.forward import CHUNK
from mixlab.model.decoder import Decoder

GPU_TOKENS = 2**15  # More tokens would make no matrix product faster.
GPU_ROWS = 512
BYTES_PER_LOGIT = 40  # Sampling sorts and sums in float64.
PADDING_SHARE = 16  # An extra pass costs about as much as a sixteenth of a full one.


class BatchLimits(NamedTuple):
    """The limits of one batch, by default for a CPU. A single row may exceed them."""

    tokens: int = CHUNK
    """The tokens of one forward pass over a cache, padding included."""
    loss_tokens: int = 4096
    """The tokens of one forward pass without a cache."""
    rows: int = 64
    batch_bytes: int = 2**28
    """The bytes of the caches in one forward pass."""
    held_bytes: int = 2**30
    """The bytes of the caches that wait for their batch, or that grow during generation."""


def free_memory(device: torch.device) -> int:
    """Return the GPU's free bytes, including those that this process's allocator holds unused."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def batch_limits(model: Decoder) -> BatchLimits:
    """Return the limits. On a GPU, which runs may share, they take a quarter of the free memory."""
    device, shape = model.embedding.device, model.architecture
    if device.type != "cuda":
        return BatchLimits()
    # The share is a power of two, so that batches seldom change with what else is on the GPU.
    part = 1 << max(0, (free_memory(device) // 32).bit_length() - 1)
    activations = 4 * 4 * (shape.width + shape.heads * shape.head_dim + shape.ffn)
    tokens = min(GPU_TOKENS, max(128, part // activations))
    rows = min(GPU_ROWS, max(1, part // (BYTES_PER_LOGIT * shape.vocab_size)))
    return BatchLimits(tokens, tokens, rows, part, 2 * part)


def batches(
    lengths: Sequence[int], sizes: Sequence[int], limits: BatchLimits
) -> Iterator[list[int]]:
    """Yield batches of row indices with similar `lengths` of new tokens. `sizes` are in bytes."""
    batch: list[int] = []
    tokens = largest = 0
    for row in sorted(range(len(lengths)), key=lambda row: (lengths[row], sizes[row])):
        rows = len(batch) + 1
        if batch and (
            rows > limits.rows
            or rows * lengths[row] > limits.tokens
            or len(batch) * lengths[row] - tokens > limits.tokens // PADDING_SHARE
            or rows * max(largest, sizes[row]) > limits.batch_bytes
        ):
            yield batch
            batch, tokens, largest = [], 0, 0
        batch.append(row)
        tokens, largest = tokens + lengths[row], max(largest, sizes[row])
    if batch:
        yield batch
