"""Count the epochs that each arm makes over each source, and enforce `max_epochs`.

The count is an estimate until the source has been tokenized, and exact afterwards.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from mixlab.data.cleaning.estimate import kept_share
from mixlab.data.reading.records import Document
from mixlab.data.size_estimate import SizeEstimate, sample_documents
from mixlab.errors import InputError
from mixlab.planning.data_planner import SourceSteps
from mixlab.planning.graph import Run
from mixlab.planning.train_planner import PlannedPhase
from mixlab.settings import format_count
from mixlab.steps.data.clean import Clean
from mixlab.steps.data.documents import ReadDocuments
from mixlab.steps.step import Node
from mixlab.storage.artifacts import Artifact
from mixlab.storage.memo import memoized
from mixlab.study.arms import BaseConfig
from mixlab.study.phases import phase_key_path
from mixlab.study.problems import SettingProblem

LEAST_KEPT = 1e-3
FULL_SAMPLES = 3  # A source that is cleaned in more ways divides this much text among them.
SAMPLE_MARGIN = 2  # A size that is extrapolated from a sample may be off by this factor.


class EpochCount(NamedTuple):
    number: float
    exact: bool
    too_many: bool


def count_epochs(
    runs: Sequence[Run], artifacts: Mapping[str, Artifact], base: BaseConfig
) -> dict[str, dict[str, EpochCount]]:
    """Return the epochs by arm and source, given one run of each arm.

    Sources with no share are sampled too, since they will be scored and so must be readable.
    """
    surveys: dict[str, SizeEstimate] = {}
    counted: dict[str, dict[str, EpochCount]] = {}
    kept = _KeptShares(runs)
    for run in runs:
        for name, node in run.documents.items():
            try:
                surveys[node.key] = surveys.get(node.key) or node.step_as(ReadDocuments).survey()
            except InputError as error:
                problem = SettingProblem(("sources", name), str(error))
                raise base.error(problem, run.arm.overrides) from None

        epochs = counted.setdefault(run.arm.name, {})
        for phase in run.phases.values():
            for name, chain in phase.chains.items():
                size, made = surveys[chain.documents.key], artifacts.get(chain.tokens.key)
                share = 1 if made else kept.of(chain)
                found = _epochs(run, phase, name, size, share, made, base)
                epochs[name] = max(found, epochs.get(name, found))
    return counted


def _epochs(
    run: Run,
    phase: PlannedPhase,
    name: str,
    size: SizeEstimate,
    kept: float,
    made: Artifact | None,
    base: BaseConfig,
) -> EpochCount:
    """Return a source's epochs at the end of a phase, including what its ancestors read."""
    settings, needed, limit = run.arm.settings, phase.read[name], phase.max_epochs
    if made:
        likely = most = made.facts["tokens"]
    else:
        text_tokens = size.bytes / settings.tokenizer.typical_bytes_per_token
        likely = (1 - size.held_out) * kept * (text_tokens + size.documents)
        most = (size.bytes + size.documents) * (1 if size.is_exact else SAMPLE_MARGIN)
        most *= math.inf if settings.sources[name].transforms else 1  # they may add any amount
    if needed > most * limit:
        message = (
            f"{name}: the arm '{run.arm.name}' needs {format_count(needed)} tokens, but "
            f"{'' if made else 'about '}{format_count(likely)} x {limit:g} epochs gives "
            f"{format_count(likely * limit)}. Add data, lower mixture.tokens or raise "
            "mixture.max_epochs."
        )
        place = (*phase_key_path(phase.name), "mixture", "tokens")
        raise base.error(SettingProblem(place, message), run.arm.overrides)
    return EpochCount(needed / likely, made is not None, needed > likely * limit)


class _KeptShares:
    """Estimates the share of a source's text that survives each way of cleaning it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        phases = (phase for run in runs for phase in run.phases.values())
        cleanings = {c.cleaned: c.documents for phase in phases for c in phase.chains.values()}
        self._ways = Counter(
            documents.step_as(ReadDocuments).content for documents in cleanings.values()
        )
        self._shares: dict[Node, float] = {}
        self._sample = lru_cache(maxsize=4)(self._read_sample)

    def _read_sample(self, documents: Node, thinning: int) -> list[Document]:
        source = documents.step_as(ReadDocuments)
        return [*sample_documents(source.files, source.reader(), thinning)]

    def of(self, chain: SourceSteps) -> float:
        if not (isinstance(step := chain.cleaned.step, Clean) and step.cleaners):
            return 1
        thinning = -(-self._ways[chain.documents.step_as(ReadDocuments).content] // FULL_SAMPLES)

        def estimate() -> float:
            sample = self._sample(chain.documents, thinning)
            return kept_share(sample, step.cleaners, step.language, step.lists, thinning)

        if chain.cleaned not in self._shares:
            share = memoized(f"kept/{chain.cleaned.key}/{thinning}", estimate)
            self._shares[chain.cleaned] = max(LEAST_KEPT, float(share))
        return self._shares[chain.cleaned]
