"""A permutation that is computed rather than listed.

It is a Feistel network over SHA-256, so the order is the same on every machine and version.
"""

import hashlib
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

_TURNS = 6
_CHUNK = 1 << 16


def _half(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def _noise(salt: str, turn: int, right: int, mask: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{salt}/{turn}/{right}".encode()).digest()[:8]) & mask


def permute_index(index: int, size: int, salt: str) -> int:
    """Where a permutation of range(size) sends an index."""
    half = _half(size)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_TURNS):
            left, right = right, left ^ _noise(salt, turn, right, mask)
        index = left << half | right
        if index < size:
            return index


def permutation_chunks(size: int, salt: str) -> Iterator[NDArray[np.int64]]:
    """`permute_index` of 0, 1, 2 and on. A turn has about sqrt(size) inputs, so it is a table."""
    half = _half(size)
    mask = (1 << half) - 1
    tables = np.array(
        [[_noise(salt, turn, right, mask) for right in range(mask + 1)] for turn in range(_TURNS)]
    )
    for start in range(0, size, _CHUNK):
        indices = np.arange(start, min(size, start + _CHUNK))
        moving = np.arange(len(indices))
        while len(moving):
            left, right = indices[moving] >> half, indices[moving] & mask
            for table in tables:
                left, right = right, left ^ table[right]
            indices[moving] = left << half | right
            moving = moving[indices[moving] >= size]
        yield indices


def permutation_prefix(count: int, size: int, salt: str) -> NDArray[np.int64]:
    """`permute_index` of the first so many indices, or of all if there are fewer."""
    chunks = islice(permutation_chunks(size, salt), -(-count // _CHUNK))
    return np.concatenate([np.zeros(0, np.int64), *chunks])[:count]
