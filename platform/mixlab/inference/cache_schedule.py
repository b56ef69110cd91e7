"""When each token enters the KV cache under an attention layout, and when it can be evicted.

The schedule is derived from the layout's own ranges, so no layout needs separate code for decoding.
A token's id is its index in the layout's arrangement. Time is counted in raw tokens.
"""

from functools import lru_cache

import numpy as np

from mixlab.model.layouts.layout import Ints, Layout, Pattern


class CacheSchedule:
    """The schedule of one document of up to `length` raw tokens."""

    def __init__(self, layout: Layout, length: int) -> None:
        # One extra raw token makes the last real one leave a cache behind too.
        arranged = layout.arrange(np.arange(length + 1)[None])
        self.length, self.added, self.positions = length, arranged.added, arranged.positions[0]
        self.patterns = arranged.patterns
        added = len(self.added)
        ends = np.max([p.ranges[0, :added, :, 1].max(axis=1) for p in self.patterns], axis=0)
        times: Ints = np.concatenate([(ends - 1 - added).clip(min=0), np.arange(length + 1)])
        self.created_at = times
        """An added token is computed together with the last raw token that it sees."""
        self._order = np.argsort(times, kind="stable")
        self._starts = np.searchsorted(times[self._order], np.arange(length + 2))
        self.last_use = {p: _last_use(p.ranges[0], times) for p in set(self.patterns)}

    def between(self, start: int, end: int) -> Ints:
        """Return the ids of these raw tokens, and of the tokens that the layout adds with them."""
        if end > self.length:
            raise ValueError(f"The cache was made for {self.length} tokens, not {end}.")
        return self._order[self._starts[start] : self._starts[end]]

    def peak_entries(self, pattern: Pattern, until: int) -> int:
        """Return the most entries that a layer with this pattern holds before the time `until`."""
        times, created = self.length + 2, self.created_at
        evicted = np.bincount(np.maximum(self.last_use[pattern], created), minlength=times)
        held = (np.bincount(created, minlength=times) - evicted)[:until].cumsum()
        return int(held.max(initial=0))


def _last_use(ranges: Ints, created_at: Ints) -> Ints:
    """Return, for each key, the time of the last query that sees it.

    Two blocks of a power of two cover any range, and blocks hand their time down to their halves.
    """
    starts, ends = ranges.reshape(-1, 2).T
    times = np.repeat(created_at, ranges.shape[1])
    starts, ends, times = (column[ends > starts] for column in (starts, ends, times))
    levels, latest = np.frexp(ends - starts)[1] - 1, np.full(len(created_at), -1)
    for level in range(levels.max(), -1, -1):
        size, here = 1 << level, levels == level
        latest[size:] = np.maximum(latest[size:], latest[:-size])
        for first in (starts[here], ends[here] - size):
            np.maximum.at(latest, first, times[here])
    return latest


def schedule_for(layout: Layout, tokens: int) -> CacheSchedule:
    """Return a memoized schedule whose length is `tokens` rounded up to a power of two."""
    return _memoized(layout, 1 << max(6, (tokens - 1).bit_length()))


_memoized = lru_cache(maxsize=8)(CacheSchedule)
