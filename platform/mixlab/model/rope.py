"""RoPE's frequencies, and the ways in which published models stretch them."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mixlab.settings import Settings


class RopeScaling(Settings):
    """Waves that turn fewer than `low` times in the `original` context are slowed by `factor`,
    those that turn more than `high` times are left, and the rest are blended."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original: int = 0
    low: float = 0
    high: float = 0
    gain: float = 1
    """Multiplies queries and keys."""

    def unchanged(self, waves: NDArray[np.float64], base: float) -> NDArray[np.float64]:
        if self.kind == "linear":
            return np.zeros_like(waves)
        if self.kind == "llama3":
            turns = self.original * waves / math.tau
            return np.clip((turns - self.low) / (self.high - self.low), 0, 1)
        # YaRN blends by the wave's index, between whole numbers.
        fast, slow = (
            len(waves) * math.log(self.original / (turns * math.tau), base)
            for turns in (self.high, self.low)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * len(waves) - 1)
        return 1 - np.clip((np.arange(len(waves)) - first) / max(last - first, 1e-3), 0, 1)


def scale_frequencies(
    waves: NDArray[np.float64], base: float, scaling: RopeScaling
) -> NDArray[np.float64]:
    """Takes and gives radians per position."""
    unchanged = scaling.unchanged(waves, base)
    return waves * (unchanged + (1 - unchanged) / scaling.factor)
