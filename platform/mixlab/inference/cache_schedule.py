"""One document under a layout, in the order of time: when each token comes, and when it can go.

It is read off the layout's own ranges, so decoding needs no second account of any layout.
A token's id is its index in the arrangement. Time counts raw tokens.
"""

from functools import lru_cache

import numpy as np

from mixlab.model.layouts.layout import Ints, Layout


class CacheSchedule:
    def __init__(self, layout: Layout, length: int) -> None:
        # One more raw token than will come, so that the last one leaves a cache behind too.
        arranged = layout.arrange(np.arange(length + 1)[None])
        self.length, self.added, self.positions = length, arranged.added, arranged.positions[0]
        self.patterns = arranged.patterns
        added = len(self.added)
        ends = np.max([p.ranges[0, :added, :, 1].max(axis=1) for p in self.patterns], axis=0)
        self.created_at: Ints = np.concatenate(
            [(ends - 1 - added).clip(min=0), np.arange(length + 1)]
        )
        """An added token is computed with the last raw token that it sees."""
        self._order = np.argsort(self.created_at, kind="stable")
        self._starts = np.searchsorted(self.created_at[self._order], np.arange(length + 2))
        self.last_use = {p: _last_use(p.ranges[0], self.created_at) for p in set(self.patterns)}

    def between(self, start: int, end: int) -> Ints:
        """The ids of these raw tokens, and of those that the layout adds with them."""
        if end > self.length:
            raise ValueError(f"The cache was made for {self.length} tokens, not {end}.")
        return self._order[self._starts[start] : self._starts[end]]

    def most_held(self, last_use: Ints, until: int) -> int:
        """The most entries that a layer holds at any time up to then."""
        times = self.length + 2
        gone = np.bincount(np.maximum(last_use, self.created_at), minlength=times)
        return int(
            (np.bincount(self.created_at, minlength=times) - gone)[:until].cumsum().max(initial=0)
        )


def _last_use(ranges: Ints, born: Ints) -> Ints:
    """For each key, the time of the last query that sees it.

    Two blocks of a power of two cover any range, and blocks hand their time down to their halves.
    """
    starts, ends = ranges.reshape(-1, 2).T
    times = np.repeat(born, ranges.shape[1])
    starts, ends, times = (column[ends > starts] for column in (starts, ends, times))
    levels, latest = np.frexp(ends - starts)[1] - 1, np.full(len(born), -1)
    for level in range(levels.max(), -1, -1):
        size, here = 1 << level, levels == level
        latest[size:] = np.maximum(latest[size:], latest[:-size])
        for first in (starts[here], ends[here] - size):
            np.maximum.at(latest, first, times[here])
    return latest


def schedule_for(layout: Layout, tokens: int) -> CacheSchedule:
    return _timeline(layout, 1 << max(6, (tokens - 1).bit_length()))


_timeline = lru_cache(maxsize=8)(CacheSchedule)
