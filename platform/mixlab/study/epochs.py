"""How often each arm repeats each source: estimated at first, exact once it is tokenized."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mixlab.data.survey import Survey, survey
from mixlab.errors import InputError
from mixlab.settings import short
from mixlab.steps.documents import Documents
from mixlab.steps.step import Node
from mixlab.storage.memo import remembered
from mixlab.store.artifacts import Artifact
from mixlab.study.arms import Template
from mixlab.study.graph import Run
from mixlab.study.problems import Problem

TRAINING_PART = 0.98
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
                surveys[node.key] = surveys.get(node.key) or _survey(node)
            except InputError as error:
                problem = Problem(("sources", name), str(error), False)
                raise template.error(problem, run.arm.overrides) from None

        settings, epochs = run.arm.settings, counted.setdefault(run.arm.name, {})
        limit = settings.mixture.max_epochs
        for name, node in zip(run.trained_on, run.train.inputs.values(), strict=True):
            size, needed = surveys[run.documents[name].key], run.tokens[name]
            if exact := node.key in artifacts:
                likely = most = artifacts[node.key].facts["tokens"]
            else:
                text_tokens = size.bytes / settings.tokenizer.typical_bytes_per_token
                likely = TRAINING_PART * (text_tokens + size.documents)
                most = (size.bytes + size.documents) * (1 if size.whole else SAMPLE_MARGIN)
            if needed > most * limit:
                about = "" if exact else "about "
                message = (
                    f"{name}: the arm '{run.arm.name}' needs {short(needed)} tokens, but "
                    f"{about}{short(likely)} x {limit:g} epochs gives {short(likely * limit)}. "
                    "Add data, lower mixture.tokens or raise mixture.max_epochs."
                )
                raise template.error(
                    Problem(("mixture", "tokens"), message, False), run.arm.overrides
                )
            epochs[name] = Epochs(needed / likely, exact, needed > likely * limit)
    return counted


def _survey(node: Node) -> Survey:
    step = node.step
    assert isinstance(step, Documents)
    return Survey(*remembered(f"survey/{node.key}", lambda: survey(step.files, step.reading)))
