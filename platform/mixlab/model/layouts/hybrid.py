"""Hybrid attention: sliding-window layers with RoPE, and global NoPE layers (arXiv 2501.18795)."""

from typing import Literal

from pydantic import Field

from mixlab.model.layouts.layout import Arrangement, Ints, Layout, Pattern, recent
from mixlab.model.layouts.window import Window
from mixlab.settings import Count


class Hybrid(Layout):
    """Most layers see a window, with RoPE. The others see the whole document, with no positions."""

    kind: Literal["hybrid"] = "hybrid"
    window: Count = 128
    """The number of keys that a token sees in a windowed layer, including its own."""
    every: Count = Field(default=4, le=1024)
    """One layer in this many is global, counting back from the last layer, which always is."""

    def arrange(self, offsets: Ints) -> Arrangement:
        local = Window(window=self.window).arrange(offsets)
        whole = Pattern(recent(offsets, offsets), rope=False)
        return Arrangement(local.positions, (*local.patterns * (self.every - 1), whole))
