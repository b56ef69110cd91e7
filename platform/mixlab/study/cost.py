"""What a training will cost on its packed rows, where documents do not attend to each other."""

from collections.abc import Sequence

import numpy as np

from mixlab.data.packers.packer import Arranger, Entry, Packer
from mixlab.model.layouts.layout import Ints, Layout

SAMPLED_TOKENS = 1 << 16
ARRANGED_ROWS = 2000


def _streamed(lengths: Ints, context: int, count: int) -> Ints:
    ends = lengths.cumsum()
    starts = np.linspace(0, ends[-1], count, endpoint=False).astype(np.int64)
    within = np.arange(context)
    places = (starts[:, None] + within) % ends[-1]
    offsets: Ints = places - (ends - lengths)[np.searchsorted(ends, places, side="right")]
    return np.minimum(offsets, within)


def _arranged(lengths: Ints, packer: Arranger, context: int, count: int) -> Ints:
    every = min(lengths.sum() // (ARRANGED_ROWS * context), len(lengths) // 64)
    some = lengths[:: max(1, every)].clip(max=ARRANGED_ROWS * context).tolist()
    rows = [*packer.arrange([Entry(*entry) for entry in enumerate(some)], (), context)]
    offsets = np.full((count, context), -1)
    for offset, row in zip(offsets, np.linspace(0, len(rows), count, False), strict=True):
        own = np.concatenate([np.arange(piece.end - piece.start) for piece in rows[int(row)]])
        offset[: len(own)] = own
    return offsets


def attended_pairs(
    lengths: Sequence[int], packer: Packer, layout: Layout, context: int
) -> tuple[float, list[float]]:
    """Rows, and each pattern's visible pairs, per real token.

    `lengths` are those of a sample of the source's documents, in tokens.
    """
    sizes, count = np.array(lengths), max(8, SAMPLED_TOKENS // context)
    if not isinstance(packer, Arranger):
        offsets = _streamed(sizes, context, count)
    elif packer.reads_text or packer.by_repository:  # These let documents see each other.
        offsets = np.arange(context)[None]
    else:
        offsets = _arranged(sizes, packer, context, count)
    tokens, patterns = int((offsets >= 0).sum()), layout.arrange(offsets).patterns
    return len(offsets) / tokens, [int(np.diff(each.ranges).sum()) / tokens for each in patterns]
