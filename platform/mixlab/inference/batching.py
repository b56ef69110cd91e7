"""How much goes into one pass of the model, which follows the device and its free memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from mixlab.inference.forward import CHUNK
from mixlab.model.decoder import Decoder

GPU_TOKENS = 2**15  # more would make no product faster
GPU_ROWS = 512
BYTES_PER_LOGIT = 40  # sampling sorts and sums in float64
PADDING_SHARE = 16  # a pass of its own costs about as much as this part of a full one


class BatchLimits(NamedTuple):
    """The defaults are a CPU's. One row goes through whatever its size."""

    tokens: int = CHUNK
    """Of one pass over a cache, padding included."""
    loss_tokens: int = 4096
    """Of one pass without a cache."""
    rows: int = 64
    batch_bytes: int = 2**28
    """Of the caches in one pass."""
    held_bytes: int = 2**30
    """Of the caches that wait for their batch, or that grow while texts are generated."""


def free_memory(device: torch.device) -> int:
    """The bytes that the GPU has free, with those that this process's allocator holds unused."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def batch_limits(model: Decoder) -> BatchLimits:
    """On a GPU the limits add up to about a quarter of the free memory, as runs may share it."""
    device, shape = model.embedding.device, model.architecture
    if device.type != "cuda":
        return BatchLimits()
    # A power of two, so that batches seldom change with what else is on the GPU.
    part = 1 << max(0, (free_memory(device) // 32).bit_length() - 1)
    activations = 4 * 4 * (shape.width + shape.heads * shape.head_dim + shape.ffn)
    tokens = min(GPU_TOKENS, max(128, part // activations))
    rows = min(GPU_ROWS, max(1, part // (BYTES_PER_LOGIT * shape.vocab_size)))
    return BatchLimits(tokens, tokens, rows, part, 2 * part)


def batches(
    lengths: Sequence[int], sizes: Sequence[int], limits: BatchLimits
) -> Iterator[list[int]]:
    """Group rows of like length, by index. Each has so many new tokens and bytes of cache."""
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
