"""Estimates, for a plan, whether a task file fits its context."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from mixlab.data.sources.task_catalogue import CatalogueFile
from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.evals.checks import context_needed, item_sizes
from mixlab.evals.tasks.kind import DEFAULT_KIND, Materials
from mixlab.planning.conventions import tokenizer_kind
from mixlab.steps.evals.score import CheckTask
from mixlab.steps.evals.task import MakeTask
from mixlab.steps.step import Node
from mixlab.storage.memo import memoized

BYTES_PER_TOKEN = 4
MOST_ESTIMATES = 64  # Each reads a task file. Every task is still checked before training.


def context_fit_notes(pending: Iterable[Node]) -> Iterator[str]:
    """Yield a warning for each task file whose items may not fit the model's context.

    This is an estimate, since planning downloads no task and trains no tokenizer.
    """
    checks: dict[Hashable, tuple[Node, CheckTask]] = {}
    for node in pending:
        if isinstance(step := node.step, CheckTask) and not step.skips_long:
            asked = step.scoring.model_dump_json(exclude={"seed"})
            checks.setdefault((node.inputs["task"], node.inputs["tokenizer"], asked), (node, step))
    for node, step in islice(checks.values(), MOST_ESTIMATES):
        each = 1 if isinstance(tokenizer_kind(node.inputs["tokenizer"]), Bytes) else BYTES_PER_TOKEN
        needed, context = _bytes_needed(node, step) // each, step.scoring.context or 0
        if needed > context:
            yield (
                f"{node.label}: too few of its items may fit the context of {context:,} tokens. It "
                f"needs a `context` of about {needed:,}, or `too_long: skip`. The exact count is "
                "checked before training."
            )


def _bytes_needed(node: Node, step: CheckTask) -> int:
    task = node.inputs["task"].step
    assert isinstance(task, MakeTask)
    if task.task.is_generated or any(isinstance(f.path, CatalogueFile) for f in task.files):
        return 0

    def measure() -> int:
        kind, tasks = step.task or DEFAULT_KIND, task.task.load(Materials(task.files))
        return context_needed(item_sizes(kind, tasks, Bytes().load(Path()), step.scoring))

    return int(memoized(f"bytes needed/{node.own_key}", measure))
