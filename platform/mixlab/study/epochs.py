"""How often each arm repeats each source: estimated at first, exact once it is tokenized."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mixlab.data.cleaning.estimate import kept_share
from mixlab.data.survey import Survey, sample_of
from mixlab.errors import InputError
from mixlab.settings import short
from mixlab.steps.clean import Clean
from mixlab.steps.documents import Documents
from mixlab.steps.step import Node
from mixlab.storage.memo import remembered
from mixlab.store.artifacts import Artifact
from mixlab.study.arms import Template
from mixlab.study.graph import Run
from mixlab.study.phases import place_of
from mixlab.study.preparation import Chain
from mixlab.study.problems import Problem
from mixlab.study.training import Training

LEAST_KEPT = 1e-3
SAMPLE_MARGIN = 2  # how far off a size scaled up from a source's start may be


class Epochs(NamedTuple):
    number: float
    exact: bool
    too_many: bool


def count_epochs(
    runs: Sequence[Run], artifacts: Mapping[str, Artifact], template: Template
) -> dict[str, dict[str, Epochs]]:
    """Takes one run of each arm. Sources with no share are surveyed too: they will be scored."""
    surveys: dict[str, Survey] = {}
    counted: dict[str, dict[str, Epochs]] = {}
    for run in runs:
        for name, node in run.documents.items():
            try:
                surveys[node.key] = surveys.get(node.key) or _documents(node).survey()
            except InputError as error:
                problem = Problem(("sources", name), str(error), False)
                raise template.error(problem, run.arm.overrides) from None

        epochs = counted.setdefault(run.arm.name, {})
        for phase in run.phases.values():
            for name, chain in phase.chains.items():
                size = surveys[chain.documents.key]
                found = _epochs(run, phase, name, size, artifacts.get(chain.tokens.key), template)
                epochs[name] = max(found, epochs.get(name, found))
    return counted


def _epochs(
    run: Run, phase: Training, name: str, size: Survey, made: Artifact | None, template: Template
) -> Epochs:
    """By the end of a phase, with what its ancestors read."""
    settings, needed, limit = run.arm.settings, phase.read[name], phase.max_epochs
    if made:
        likely = most = made.facts["tokens"]
    else:
        text_tokens = size.bytes / settings.tokenizer.typical_bytes_per_token
        likely = (1 - size.held_out) * _kept(phase.chains[name]) * (text_tokens + size.documents)
        most = (size.bytes + size.documents) * (1 if size.whole else SAMPLE_MARGIN)
        most *= math.inf if settings.sources[name].transforms else 1  # they may add any amount
    if needed > most * limit:
        message = (
            f"{name}: the arm '{run.arm.name}' needs {short(needed)} tokens, but "
            f"{'' if made else 'about '}{short(likely)} x {limit:g} epochs gives "
            f"{short(likely * limit)}. Add data, lower mixture.tokens or raise mixture.max_epochs."
        )
        place = (*place_of(phase.name), "mixture", "tokens")
        raise template.error(Problem(place, message, False), run.arm.overrides)
    return Epochs(needed / likely, made is not None, needed > likely * limit)


def _documents(node: Node) -> Documents:
    assert isinstance(node.step, Documents)
    return node.step


def _kept(chain: Chain) -> float:
    """The share of a source that its cleaning is likely to leave."""
    if not (isinstance(step := chain.cleaned.step, Clean) and step.cleaners):
        return 1

    def estimate() -> float:
        source = _documents(chain.documents)
        sample = sample_of(source.files, source.reader())
        return kept_share(sample, step.cleaners, step.language, step.lists)

    return max(LEAST_KEPT, float(remembered(f"kept/{chain.cleaned.key}", estimate)))
