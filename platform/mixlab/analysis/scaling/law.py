"""Fits a scaling law to the losses of one arm's runs.

The law is L = E + A/N^alpha + B/D^beta for N parameters and D tokens (arXiv 2203.15556). If the
runs cannot tell A from B, it is L = E + A/C^alpha for C = 6ND FLOPs.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

FLOPS_PER_PARAMETER = 6
"""The FLOPs of both passes, for each parameter and token."""
SAME_SIZE = 1.1
SAME_RATIO = 1.4
"""Sizes, or ratios of tokens to parameters, count as one unless they are this factor apart."""
HUBER_DELTA = 1e-3
LEAST_FOR_TWO_TERMS, LEAST_FOR_TWO_EXPONENTS = 5, 8
EXPONENTS = np.geomspace(0.01, 2, 24)
STARTS = 3


class Losses(NamedTuple):
    """The mean loss at each distinct pair of parameters and tokens."""

    parameters: Array
    tokens: Array
    values: Array

    def where(self, mask: NDArray[np.bool_]) -> "Losses":
        return Losses(*(column[mask] for column in self))

    @property
    def flops(self) -> Array:
        return FLOPS_PER_PARAMETER * self.parameters * self.tokens

    @property
    def sizes(self) -> list[float]:
        """The fewest parameters of each distinct size, in rising order."""
        sizes: list[float] = []
        for parameters in sorted(self.parameters):
            if not sizes or parameters >= SAME_SIZE * sizes[-1]:
                sizes.append(float(parameters))
        return sizes

    def usual_tokens(self, parameters: Array) -> Array:
        """Return the tokens on the power of the size that passes closest to these runs."""
        line = np.polyfit(np.log(self.parameters), np.log(self.tokens), 1)
        return np.asarray(np.exp(np.polyval(line, np.log(parameters))))

    @property
    def separates_tokens(self) -> bool:
        """Whether the tokens vary apart from the size, which a law with two terms needs."""
        ratios = self.tokens / self.usual_tokens(self.parameters)
        return len(ratios) >= LEAST_FOR_TWO_TERMS and ratios.max() >= SAME_RATIO * ratios.min()


@dataclass(frozen=True)
class PowerLaw:
    """A constant plus one falling power of compute, or one each of parameters and tokens."""

    losses: Losses
    """The runs that the law is fitted to. Each term's coefficient is its value at their centre."""
    coefficients: Array
    exponents: Array
    """The exponent of each term, or one that both terms share."""

    @property
    def has_two_terms(self) -> bool:
        return len(self.coefficients) == 3

    def _logs(self, parameters: Array, tokens: Array) -> Array:
        """Return the logarithm of each term's variable over its centre: [runs, terms]."""
        fitted = np.log([self.losses.parameters, self.losses.tokens]).mean(1)
        logs = np.log([parameters, tokens]).T - fitted
        return np.asarray(logs if self.has_two_terms else logs.sum(1, keepdims=True))

    def basis(self, parameters: Array, tokens: Array) -> Array:
        powers = np.exp(-self.exponents * self._logs(parameters, tokens))
        return np.column_stack([np.ones(len(powers)), powers])

    def predict(self, parameters: Array, tokens: Array) -> Array:
        return self.basis(parameters, tokens) @ self.coefficients

    def errors(self, losses: Losses) -> Array:
        """Return the logarithm of each prediction over its measured loss."""
        return np.log(self.predict(losses.parameters, losses.tokens) / losses.values)

    def jacobian(self, parameters: Array, tokens: Array) -> Array:
        """Return the derivatives of the log prediction by the coefficients and the exponents."""
        basis = self.basis(parameters, tokens)
        slopes = -basis[:, 1:] * self.coefficients[1:] * self._logs(parameters, tokens)
        slopes = slopes.sum(1) if len(self.exponents) == 1 else slopes
        return np.asarray(np.column_stack([basis, slopes]) / (basis @ self.coefficients)[:, None])

    def leverage(self, parameters: Array, tokens: Array) -> Array:
        """Return the variance of each log prediction, in units of one run's variance."""
        inverse = np.linalg.pinv(self.jacobian(*self.losses[:2]), rcond=1e-9)
        return np.asarray(np.square(self.jacobian(parameters, tokens) @ inverse).sum(1))

    @property
    def terms(self) -> list[tuple[float, float]]:
        """Return each term's coefficient and exponent, as the formula writes them."""
        unit = 1 if self.has_two_terms else 1 / FLOPS_PER_PARAMETER
        scaled = (self.basis(np.array([unit]), np.ones(1))[0] * self.coefficients)[1:]
        exponents = np.broadcast_to(self.exponents, scaled.shape)
        return list(zip(scaled.tolist(), exponents.tolist(), strict=True))

    def best_parameters(self, flops: float) -> float | None:
        """Return the size with the least loss for these FLOPs, or None if the law has none."""
        if not self.has_two_terms or self.coefficients[1:].min() < 1e-4 * self.coefficients.sum():
            return None
        (a, alpha), (b, beta) = self.terms
        logarithm = math.log(alpha * a / (beta * b)) + beta * math.log(flops / FLOPS_PER_PARAMETER)
        return math.exp(logarithm / (alpha + beta))


def _huber(law: PowerLaw) -> float:
    from scipy.special import huber

    return float(huber(HUBER_DELTA, law.errors(law.losses)).sum())


def _with_exponents(losses: Losses, terms: int, exponents: Array) -> PowerLaw:
    """Return the law with these exponents that has the least squared relative error."""
    from scipy.optimize import nnls

    basis = PowerLaw(losses, np.ones(terms + 1), exponents).basis(*losses[:2])
    coefficients, _ = nnls(basis / losses.values[:, None], np.ones(len(basis)))
    return PowerLaw(losses, coefficients, exponents)


def _refine(start: PowerLaw) -> PowerLaw:
    from scipy.optimize import least_squares

    losses, linear, powers = start.losses, len(start.coefficients), len(start.exponents)

    def law(values: Array) -> PowerLaw:
        return PowerLaw(losses, values[:linear], values[linear:])

    def errors(values: Array) -> Array:
        return law(values).errors(losses)

    def jacobian(values: Array) -> Array:
        return law(values).jacobian(*losses[:2])

    found = least_squares(
        errors,
        np.concatenate([start.coefficients, start.exponents]),
        jacobian,
        ([0] * linear + [EXPONENTS[0]] * powers, [np.inf] * linear + [EXPONENTS[-1]] * powers),
        loss="huber",
        f_scale=HUBER_DELTA,
        gtol=1e-14,
    )
    return law(found.x)


def _fit(losses: Losses, terms: int, exponents: int) -> PowerLaw:
    """Minimize the Huber loss of the logarithms, from the best starts on a grid of exponents."""
    grid = itertools.product(EXPONENTS, repeat=exponents)
    starts = sorted((_with_exponents(losses, terms, np.array(each)) for each in grid), key=_huber)
    return min(map(_refine, starts[:STARTS]), key=_huber)


def _scatter(law: PowerLaw) -> float:
    """Return the standard deviation of the log losses around the law."""
    errors = law.errors(law.losses)
    freedom = len(errors) - len(law.coefficients) - len(law.exponents)
    return math.sqrt(float(errors @ errors) / freedom)


def fit_law(losses: Losses) -> PowerLaw:
    """Return the law with the fewest free numbers that describes the losses of three or more sizes.

    The two terms share an exponent (arXiv 2403.08540) unless one each halves the scatter, because
    a free exponent that only follows the noise predicts larger runs worse.
    """
    if not losses.separates_tokens:
        return _fit(losses, terms=1, exponents=1)
    shared = _fit(losses, terms=2, exponents=1)
    if len(losses.values) < LEAST_FOR_TWO_EXPONENTS or _scatter(shared) < 1e-6:
        return shared
    free = _fit(losses, terms=2, exponents=2)
    return free if _scatter(free) < _scatter(shared) / 2 else shared
