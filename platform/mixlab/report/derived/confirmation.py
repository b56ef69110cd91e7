"""Writes the study that tests a proposed mixture against the present one and the best tried."""

import math
from collections.abc import Mapping
from typing import Any

from mixlab.analysis.mixtures.suggestion import Suggestion
from mixlab.report.derived.study_file import study_text

SEEDS = 3


def _is_same(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    names = {*one, *other}
    return all(math.isclose(one.get(n, 0), other.get(n, 0), abs_tol=5e-4) for n in names)


def confirming_study(
    found: Suggestion,
    name: str,
    data: dict[str, Any],
    place: str,
    seed: int,
    present_epochs: int | None,
) -> str:
    """Return a study file whose arms replace the proposed shares, which `data` has at `place`.

    The present mixture is the baseline, since it is the one to beat. `present_epochs` is the
    `max_epochs` that it needs, if it needs more than the others. The seeds are new, because the
    best of many runs was partly lucky.
    """
    arms: list[dict[str, Any]] = []
    is_present = found.present is not None and _is_same(found.present, found.shares)
    if found.present and not is_present:
        more = {f"{place}.max_epochs": present_epochs} if present_epochs else {}
        arms.append({"name": "present", "set": {f"{place}.shares": found.present, **more}})
    if found.rival and not (found.present and _is_same(found.present, found.rival)):
        rival = "best-tried" if found.rival == found.best_tried else "runner-up"
        arms.append({"name": rival, "set": {f"{place}.shares": found.rival}})
    arms = [{"name": "present"}, *arms] if is_present else [*arms, {"name": "suggested"}]
    design = {"arms": arms, "seeds": list(range(seed, seed + SEEDS))}
    return study_text({"name": f"{name[:90]}-confirm"} | data | design)
