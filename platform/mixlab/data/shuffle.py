"""A pseudorandom permutation that is computed per index, without storing a list.

It is a Feistel network over SHA-256, so the order is the same on every machine and version.
"""

import hashlib
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6
_CHUNK = 1 << 16


def _half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def _hash(salt: str, turn: int, right: int, mask: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{salt}/{turn}/{right}".encode()).digest()[:8]) & mask


def permute_index(index: int, size: int, salt: str) -> int:
    """Return the value at `index` of a permutation of range(size) that `salt` selects."""
    half = _half_bits(size)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ _hash(salt, turn, right, mask)
        index = left << half | right
        if index < size:
            return index


def permutation_chunks(size: int, salt: str) -> Iterator[NDArray[np.int64]]:
    """Yield the whole permutation in chunks.

    A Feistel round has only about sqrt(size) inputs, so each round is computed once as a table.
    """
    half = _half_bits(size)
    mask = (1 << half) - 1
    tables = np.array(
        [[_hash(salt, turn, right, mask) for right in range(mask + 1)] for turn in range(_ROUNDS)]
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
    """Return the first `count` values of the permutation, or all of them if there are fewer."""
    chunks = islice(permutation_chunks(size, salt), -(-count // _CHUNK))
    return np.concatenate([np.zeros(0, np.int64), *chunks])[:count]
