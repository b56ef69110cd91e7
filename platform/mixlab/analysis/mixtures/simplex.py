"""Searches among the mixtures whose shares lie within bounds."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from mixlab.analysis.mixtures.regressors import Floats
from mixlab.data.mixture import apportion
from mixlab.errors import InputError

NEXT_MIXTURES = 4
PARTS = 1000
"""Proposed shares are multiples of 1 / PARTS."""


def project(rows: Floats, low: Floats, high: Floats) -> Floats:
    """Project each row onto the mixtures whose shares lie within the bounds."""
    under, over = (rows - high).min(1, keepdims=True), (rows - low).max(1, keepdims=True)
    for _ in range(40):
        middle = (under + over) / 2
        too_much = np.clip(rows - middle, low, high).sum(1, keepdims=True) > 1
        under, over = np.where(too_much, middle, under), np.where(too_much, over, middle)
    return np.asarray(np.clip(rows - over, low, high))


def best_candidates(
    rank: Callable[[Floats], Floats], tried: Floats, low: Floats, high: Floats, draws: int
) -> Floats:
    """Return the best mixtures of a narrowing random search. `rank` sorts mixtures, best first."""
    rng, best = np.random.default_rng(0), project(tried, low, high)
    for spread in (0.3, 0.2, 0.1, 0.1, 0.05, 0.03, 0.01):
        around = np.sqrt(best[rng.integers(len(best), size=draws)])
        fresh = rng.normal(around, spread / np.sqrt(tried.shape[1] / 2)).clip(0) ** 2 + 1e-12
        pool = np.r_[best, project(fresh / fresh.sum(1, keepdims=True), low, high)]
        best = rank(pool)[: draws // 50]
    return best


def share_bounds(
    sources: Sequence[str], shares: Floats, caps: Mapping[str, float]
) -> tuple[Floats, Floats]:
    """Return each source's lowest and highest share, so that no fit has to extrapolate."""
    allowed = (
        np.floor(np.array([min(1, caps.get(name, 1)) for name in sources]) * PARTS + 1e-6) / PARTS
    )
    high = np.minimum(np.ceil(shares.max(0) * PARTS - 1e-6) / PARTS, allowed)
    if high.sum() < 1 - 1e-9:
        within = "" if allowed.sum() < 1 else " with shares no larger than those that were tried"
        raise InputError(
            f"no mixture stays within max_epochs{within}: the sources can fill only "
            f"{high.sum():.1%} of the tokens. Lower the tokens, or raise max_epochs."
        )
    return np.minimum(shares.min(0), high), high


def round_shares(sources: Sequence[str], shares: Floats) -> dict[str, float]:
    exact = {name: Fraction(round(n * 10**9)) for name, n in zip(sources, shares, strict=True)}
    return {name: parts / PARTS for name, parts in apportion(PARTS, exact).items()}


def far_apart(candidates: Floats, tried: Floats) -> list[Floats]:
    """Pick the candidates that are furthest from every mixture tried and from one another."""
    distances = np.array([abs(tried - row).sum(1).min() for row in candidates])
    chosen: list[Floats] = []
    while len(chosen) < NEXT_MIXTURES and distances.max() > 0.02:
        chosen.append(candidates[distances.argmax()])
        distances = np.minimum(distances, abs(candidates - chosen[-1]).sum(1))
    return chosen
