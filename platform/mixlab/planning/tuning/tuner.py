"""Decide which of one arm's candidates to train in each round, and which of them wins."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mixlab.planning.tuning.samplers import UnitPoint, propose, values_at
from mixlab.study.search import Search, Values


class Turn(NamedTuple):
    """One candidate's training at one rung, on all the tuning seeds."""

    candidate: int
    rung: int


class Tuner:
    """Is asked for a round of turns, and must be told all their losses before it is asked again.

    A lower loss is better, and that of a candidate that diverged is infinite.
    """

    def __init__(self, search: Search, grid: Sequence[Values] = ()) -> None:
        """`grid` has the candidates, if the search is a grid."""
        self.search, self._grid = search, grid
        self.candidates: list[Values] = []
        self._points: list[UnitPoint] = []
        self._losses: list[dict[int, float]] = [{} for _ in search.divisors]
        """Each rung's losses, by candidate."""
        self._diverged: set[int] = set()
        self.turns_left = search.rung_sizes
        """The most turns that later rounds can have, at each rung."""

    def ask(self) -> list[Turn]:
        """Return the next round's turns, or none if the search has ended."""
        known = len(self.candidates)
        if self.search.is_grid:
            self.candidates = list(self._grid)
        elif self.turns_left[0]:
            losses = [math.inf if n in self._diverged else self._losses[0][n] for n in range(known)]
            self._points += (points := propose(self.search, self._points, losses))
            self.candidates += [values_at(self.search, point) for point in points]
        turns = [Turn(number, 0) for number in range(known, len(self.candidates))]
        if self.search.is_grid or not turns:
            self.turns_left[0] = len(turns)
        for rung in range(1, len(self._losses)):
            turns += self._promotions(rung, is_last=not turns)
        for turn in turns:
            self.turns_left[turn.rung] -= 1
        return turns

    def _promotions(self, rung: int, *, is_last: bool) -> list[Turn]:
        """Fill a rung up to its share of the rung below, with the best that it does not have yet.

        Until the rung below is complete, the share is rounded down. No decision then depends on
        `trials`, and the candidates that come last still have a place to win.
        """
        assert self.search.halving
        below, here = self._losses[rung - 1 : rung + 1]
        places = (math.ceil if is_last else math.floor)(len(below) / self.search.halving.factor)
        waiting = [number for number in self._ranked(rung - 1) if number not in here]
        return [Turn(number, rung) for number in waiting[: places - len(here)]]

    def tell(self, turn: Turn, loss: float) -> None:
        self._losses[turn.rung][turn.candidate] = loss
        if not math.isfinite(loss):
            self._diverged.add(turn.candidate)

    def _ranked(self, rung: int) -> list[int]:
        losses = self._losses[rung]
        return sorted(losses.keys() - self._diverged, key=lambda number: (losses[number], number))

    @property
    def winner(self) -> Values | None:
        """Return the best candidate of the longest rung that has one, or None if all diverged."""
        ranked = (n for rung in reversed(range(len(self._losses))) for n in self._ranked(rung))
        return next((self.candidates[number] for number in ranked), None)
