"""Sliding-window attention within each document."""

from typing import Literal

from mixlab.model.layouts.layout import Arrangement, Ints, Layout, Pattern, recent
from mixlab.settings import Count


class Window(Layout):
    """Each token sees only the latest tokens of its document."""

    kind: Literal["window"] = "window"
    window: Count = 128
    """The number of keys that a token sees, including its own."""

    def arrange(self, offsets: Ints) -> Arrangement:
        ranges = recent(offsets, offsets.clip(max=self.window - 1))
        return Arrangement(offsets.clip(min=0), (Pattern(ranges),))
