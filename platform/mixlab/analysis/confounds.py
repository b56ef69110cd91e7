"""Finds confounds: differences between an arm and its baseline that the study did not vary."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from mixlab.settings import format_count

SIZE = re.compile(r"model(\.(size|layers|width|heads|kv_heads|ffn|from))?")
FLOPS_TOLERANCE = 0.01
_CAUSES = {
    "tokens": re.compile(r"(phases\.[^.]+\.)?mixture\.tokens"),
    "parameters": SIZE,
    "tokenizer": re.compile(r"tokenizer(\..+)?|model\.from"),
}
"""For each trait, the settings through which a study changes it on purpose."""


class ArmFacts(NamedTuple):
    """What a study sets for an arm, and the traits that follow from it."""

    overrides: Mapping[str, Any]
    traits: Mapping[str, Any]
    """Numbers or texts, and the `epochs` of each source. None means that a trait is unknown."""


class Confound(BaseModel):
    arm: str
    baseline: str
    what: str
    value: str
    baseline_value: str


def _format_pair(first: Any, second: Any) -> tuple[str, str]:
    """Format two values with enough digits to tell them apart."""
    if isinstance(first, str):
        return first, second
    if max(first, second) >= 10**13 or isinstance(first, float):
        return f"{first:.3g}", f"{second:.3g}"
    brief = format_count(first), format_count(second)
    return brief if len(set(brief)) == 2 else (f"{first:,}", f"{second:,}")


def _differences(ours: ArmFacts, theirs: ArmFacts) -> Iterator[tuple[str, Any, Any]]:
    """Yield each trait that differs without having been varied, with both of its values."""
    paths = ours.overrides.keys() | theirs.overrides.keys()
    varied = [p for p in paths if ours.overrides.get(p, ()) != theirs.overrides.get(p, ())]
    for name, value in ours.traits.items():
        other = theirs.traits.get(name)
        if value is None or other is None or value == other:
            continue
        if name == "epochs":  # Below one epoch, nothing is repeated.
            for source in value | other:
                pair = [round(epochs.get(source, 0.0), 2) for epochs in (value, other)]
                if max(pair) > 1 and pair[0] != pair[1]:
                    yield f"epochs of {source}", pair[0], pair[1]
        elif (
            name == "active parameters"
            and not any(each.traits[name] != each.traits["parameters"] for each in (ours, theirs))
        ) or (name == "FLOPs" and abs(value - other) <= FLOPS_TOLERANCE * other):
            continue
        elif not (name in _CAUSES and any(map(_CAUSES[name].fullmatch, varied))):
            yield name, value, other


def find_confounds(
    profiles: Mapping[str, ArmFacts], baselines: Mapping[str, str]
) -> list[Confound]:
    return [
        Confound(arm=arm, baseline=baseline, what=what, value=shown[0], baseline_value=shown[1])
        for arm, baseline in baselines.items()
        for what, ours, theirs in _differences(profiles[arm], profiles[baseline])
        if (shown := _format_pair(ours, theirs))
    ]
