"""A plug-in objective: some inputs are masked, and the targets after them count more."""

from typing import Literal

import numpy as np
from torch.nn.functional import cross_entropy

from mixlab.plugins import Objective, Targets


class Masked(Objective):
    kind: Literal["masked"] = "masked"
    rate: float = 0.25
    """The share of the inputs that the token 0 replaces."""
    weight: float = 3
    """The weight of a target whose input is masked. The other targets have the weight 1."""

    def prepare(self, rows, rng):
        masked = rng.random(rows.tokens.shape) < self.rate
        weights = np.where(masked, self.weight, 1) * (rows.targets >= 0)
        noisy = rows._replace(tokens=np.where(masked, 0, rows.tokens))
        return noisy, Targets(rows.targets, weights.astype(np.float32))

    def normalizer(self, targets):
        return float(targets.weights.sum())

    def loss(self, hidden, head, targets):
        logits = head.logits(hidden).float()
        each = cross_entropy(logits.mT, targets.ids, ignore_index=-1, reduction="none")
        return (each * targets.weights).sum(), each
