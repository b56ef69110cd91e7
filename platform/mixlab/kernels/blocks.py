"""Block-sparse masks for the GPU kernels: the key blocks that each query block touches."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def classify_blocks(ranges: Ints, keys: int, block_q: int, block_k: int) -> tuple[Flags, Flags]:
    """Return the full and the partial blocks, each as [batch, query blocks, key blocks].

    In a full block every query sees every key, so it needs no mask. A block that runs past
    the last query or key is never full.
    """
    batch, queries = ranges.shape[:2]
    rows, columns = -(-queries // block_q), -(-keys // block_k) + 1
    row = np.arange(batch)[:, None] * rows + np.arange(queries) // block_q
    origin = np.broadcast_to(row[..., None] * columns, ranges.shape[:3])

    def ranges_over_each_block(first: Ints, last: Ints) -> Ints:
        some = first < last
        opened, closed = (
            np.bincount((origin + edge)[some], minlength=batch * rows * columns)
            for edge in (first, last)
        )
        return np.cumsum((opened - closed).reshape(batch, rows, columns), axis=-1)[..., :-1]

    starts, ends = ranges[..., 0], ranges[..., 1]
    full = ranges_over_each_block(-(-starts // block_k), ends // block_k) == block_q
    touched = ranges_over_each_block(starts // block_k, -(-ends // block_k)) > 0
    return full, touched & ~full


def block_lists(full: Flags, partial: Flags) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return (bounds, blocks). Row r has its full blocks at bounds[2r]:bounds[2r+1], and its
    partial blocks right after them."""
    both = np.stack([full, partial], axis=2)
    bounds = np.concatenate([[0], both.sum(axis=-1).cumsum()])
    blocks = np.append(np.nonzero(both)[-1], 0)  # never empty, so that it has an address
    return bounds.astype(np.int32), blocks.astype(np.int32)


def padded_bounds(ranges: Ints, multiple: int) -> NDArray[np.int32]:
    """Return starts and ends by turns, as [batch, 2 x ranges, queries]. Padding sees nothing."""
    padded = np.pad(ranges, [(0, 0), (0, -ranges.shape[1] % multiple), (0, 0), (0, 0)])
    return np.ascontiguousarray(padded.reshape(*padded.shape[:2], -1).swapaxes(1, 2), np.int32)
