"""Recognise packed causal rows in attention ranges, and describe them by cumulative lengths."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixlab.kernels.blocks import Flags, Ints

MAX_SEGMENTS = 65_535  # CUDA's limit on the side of a grid that the flash operator uses for them


@dataclass(frozen=True)
class Segments:
    """The rows of a batch, laid end to end and cut into documents and runs of padding."""

    cumulative: NDArray[np.int32]
    """[segments + 1]: where each segment starts, and then where the last one ends."""
    longest: int
    window: int | None
    """How many keys a query sees at most, its own included, if that hides any of its document."""
    padding: Flags | None
    """[batch x queries]: the queries that see nothing, if there are any."""


def find_segments(ranges: Ints, keys: int) -> Segments | None:
    """Return the segments in which causal attention gives exactly these ranges, if any do."""
    if keys != ranges.shape[1] or not ranges.size:
        return None
    starts, ends = ranges[..., 0], ranges[..., 1]
    seen, after = (ends - starts).sum(axis=-1), np.arange(1, keys + 1)
    # Ranges are disjoint, so those that all lie among the `seen` latest keys fill that stretch.
    if ((ends > starts) & ((ends > after[:, None]) | (starts < (after - seen)[..., None]))).any():
        return None
    padding = seen == 0
    opens = seen == 1
    opens[:, 0] = True
    opens[:, 1:] |= padding[:, 1:] != padding[:, :-1]
    cumulative = np.append(np.flatnonzero(opens), opens.size)
    lengths, seen, padding = np.diff(cumulative), seen.ravel(), padding.ravel()
    so_far = np.arange(1, opens.size + 1) - np.repeat(cumulative[:-1], lengths)
    window = int(seen.max())
    if len(lengths) > MAX_SEGMENTS or (seen != so_far.clip(max=window))[~padding].any():
        return None
    return Segments(
        cumulative.astype(np.int32),
        int(lengths.max()),
        window if (so_far[~padding] > window).any() else None,
        padding if padding.any() else None,
    )
