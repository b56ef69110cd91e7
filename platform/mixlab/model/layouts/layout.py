"""The base class of attention layouts, which map packed rows to positions and ranges of keys."""

from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mixlab.settings import Method

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Pattern:
    """One layer's attention pattern: the keys that each query sees, and whether RoPE applies."""

    ranges: Ints
    """[batch, length, at most 3, 2]: each query's half-open ranges of keys, as in `Spans`."""
    rope: bool = True


@dataclass(frozen=True)
class Arrangement:
    """A batch as the model sees it: the layout's own tokens first, and then the raw ones.

    Only attention mixes tokens, and it goes by ranges and positions, so this one order serves
    every layout. The added tokens predict nothing and are never predicted.
    """

    positions: Ints
    """[batch, length], for RoPE."""
    patterns: tuple[Pattern, ...]
    """The patterns repeat over the layers, aligned so that the last layer has the last one."""
    added: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """[length - raw tokens]: which of the layout's learned embeddings each added token is."""


def pattern_index(layer: int, layers: int, patterns: int) -> int:
    """Return which of an arrangement's patterns a layer uses."""
    return (layer - layers) % patterns


class Layout(Method):
    """An attention layout. Training and decoding both follow what `arrange` returns."""

    per_batch = ("arrange",)

    @property
    def embeddings(self) -> int:
        """How many learned embeddings the layout's added tokens need."""
        return 0

    @abstractmethod
    def arrange(self, offsets: Ints) -> Arrangement:
        """Return the batch's positions and attention patterns, as a pure function of `offsets`.

        offsets: [batch, raw tokens], each token's index in its document, or -1 for padding.
        """


def recent(offsets: Ints, reach: Ints) -> Ints:
    """Return the ranges in which each token sees itself and the `reach` tokens before it.

    The shape is [batch, tokens, 1, 2]. Padding sees nothing.
    """
    index = np.broadcast_to(np.arange(offsets.shape[1]), offsets.shape)
    ranges = np.stack([index - reach, index + 1], axis=-1)
    return np.where(offsets[..., None] >= 0, ranges, 0)[:, :, None]
