"""Gist attention, in which learned tokens summarise older text (UniGist, arXiv 2509.15763).

`ratio` raw tokens and the gist that follows them form a unit. Tokens are stored as
sinks | gists | raw tokens (the gist shift), so that what a query sees of each is one range.
"""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from mixlab.model.layouts.layout import Arrangement, Ints, Layout, Pattern, recent
from mixlab.settings import Count, Whole


class Gist(Layout):
    """Each token sees the sinks, its document's gists so far, and a window of raw tokens."""

    kind: Literal["gist"] = "gist"
    ratio: Count = 4
    """The number of raw tokens per gist."""
    window: Whole = 128
    """The number of raw tokens that stay visible before the current unit, a multiple of `ratio`."""
    sinks: Whole = Field(default=4, le=4096)
    """The number of learned tokens that every token sees. Packed documents share them."""

    @model_validator(mode="after")
    def _whole_units(self) -> Self:
        if self.window % self.ratio:
            raise ValueError(
                f"the window moves by whole units, so `window` ({self.window}) must be a multiple "
                f"of `ratio` ({self.ratio}). Try {-(-self.window // self.ratio) * self.ratio}."
            )
        return self

    @property
    def embeddings(self) -> int:
        return self.sinks + 1

    def arrange(self, offsets: Ints) -> Arrangement:
        batch, tokens = offsets.shape
        sinks, gists = self.sinks, tokens // self.ratio
        added = sinks + gists
        real = offsets >= 0
        unit, within = np.divmod(offsets, self.ratio)
        closes = real & (within == self.ratio - 1)
        next_gist = sinks + closes.cumsum(axis=1) - closes

        ranges = np.zeros((batch, added + tokens, 3, 2), np.int64)
        positions = np.zeros((batch, added + tokens), np.int64)
        ranges[:, :sinks, 0, 1] = np.arange(1, sinks + 1)
        positions[:, :sinks] = np.arange(sinks)

        raw = ranges[:, added:]
        raw[:, :, 0, 1] = sinks
        raw[:, :, 1] = np.stack([next_gist - unit, next_gist], axis=-1)
        raw[:, :, 2:] = added + recent(offsets, np.minimum(offsets, self.window + within))
        raw[~real] = 0
        positions[:, added:] = sinks + offsets.clip(min=0)

        # A gist sees what its unit's last token sees, and itself, at the next token's position.
        # Rows of several documents fill fewer gists; the spare ones see nothing and go unseen.
        rows, slots = np.nonzero(closes)[0], next_gist[closes]
        ranges[rows, slots] = raw[closes]
        ranges[rows, slots, 1, 1] += 1
        positions[rows, slots] = sinks + offsets[closes] + 1

        return Arrangement(positions, (Pattern(ranges),), np.arange(added).clip(max=sinks))
