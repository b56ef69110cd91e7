"""`Spans`: the keys that each query sees, with each backend's tiling, shared by all layers."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import combinations
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

MAX_RANGES = 3

T = TypeVar("T")

# A compiled backward pass keeps only `Spans.tensor`, so the tilings live as long as its storage.
_by_storage: "WeakKeyDictionary[torch.UntypedStorage, Spans]" = WeakKeyDictionary()


class Spans:
    """The ranges of keys that each query attends to.

    ranges: integers [batch, queries, at most 3, 2]. Each pair is a half-open range of keys.
    A query's ranges are disjoint, in any order, and may be empty.
    """

    def __init__(self, ranges: torch.Tensor | NDArray[np.integer]) -> None:
        given = ranges.detach().cpu().numpy() if isinstance(ranges, torch.Tensor) else ranges
        given = np.asarray(given)
        if given.dtype.kind not in "iu":
            raise ValueError(f"ranges must be integers, not {given.dtype}.")
        if given.ndim != 4 or given.shape[3] != 2 or not 1 <= given.shape[2] <= MAX_RANGES:
            raise ValueError(
                f"ranges must have the shape [batch, queries, 1 to {MAX_RANGES}, 2], "
                f"not {list(given.shape)}."
            )
        if (given[..., 1] < given[..., 0]).any():
            raise ValueError("A range ends before it starts. An empty range has start == end.")
        empty = given[..., 0] == given[..., 1]
        self.ranges: NDArray[np.int64] = np.where(empty[..., None], 0, given).astype(np.int64, "C")
        if self.ranges.min(initial=0) < 0:
            raise ValueError("A range starts below key 0.")
        starts, ends = self.ranges[..., 0], self.ranges[..., 1]
        for one, other in combinations(range(given.shape[2]), 2):
            shared = (starts[..., one] < ends[..., other]) & (starts[..., other] < ends[..., one])
            if shared.any():
                row, query = np.argwhere(shared)[0]
                raise ValueError(f"The ranges of query {query} in row {row} overlap.")
        self.keys_needed = int(ends.max(initial=0))
        self._tilings: dict[Hashable, Any] = {}
        # The twin shares the tilings but lacks the tensor, which it would keep alive for ever.
        twin = object.__new__(Spans)
        vars(twin).update(vars(self))
        with torch.inference_mode(False):
            self.tensor = torch.from_numpy(self.ranges)
            """The ranges on the host, as compiled code takes them."""
        _by_storage[self.tensor.untyped_storage()] = twin

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "Spans":
        """Find the spans that own this tensor, with their tilings. A copy gives new spans."""
        known = _by_storage.get(tensor.untyped_storage())
        return known if known and known.ranges.shape == tensor.shape else cls(tensor)

    def __reduce__(self) -> tuple[type["Spans"], tuple[NDArray[np.int64]]]:
        return Spans, (self.ranges,)

    @cached_property
    def pairs(self) -> int:
        """How many query-key pairs are visible."""
        return int(np.diff(self.ranges).sum())

    @cached_property
    def causal(self) -> bool:
        """Whether every query sees exactly the keys up to its own index."""
        seen = np.arange(1, self.ranges.shape[1] + 1)
        ends_there = (self.ranges[..., 1].max(axis=-1) == seen).all()
        return bool(ends_there) and self.pairs == len(self.ranges) * int(seen.sum())

    def tiling(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """Return `build(ranges, *arguments)`, which is computed only on the first call."""
        key = (build, arguments)
        if key not in self._tilings:
            with torch.inference_mode(False):  # or its tensors could not serve training later
                self._tilings[key] = build(self.ranges, *arguments)
        return cast(T, self._tilings[key])
