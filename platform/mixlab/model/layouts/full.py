"""The full attention layout: causal attention within each document."""

from typing import Literal

from mixlab.model.layouts.layout import Arrangement, Ints, Layout, Pattern, recent


class Full(Layout):
    """Each token sees all of its document so far."""

    kind: Literal["full"] = "full"

    def arrange(self, offsets: Ints) -> Arrangement:
        return Arrangement(offsets.clip(min=0), (Pattern(recent(offsets, offsets)),))
