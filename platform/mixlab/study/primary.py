"""Checks a study's `primary` metrics against what its runs will measure."""

import re
from collections.abc import Sequence

from mixlab.errors import hint
from mixlab.evals.metrics import DESCRIPTIVE, MEANS, along_the_way, is_for_tuning
from mixlab.steps.score import ScoreTask
from mixlab.study.graph import Run
from mixlab.study.loading import Study

_MEASURES = [name for name in (*MEANS, "bits_per_byte") if name not in DESCRIPTIVE]


def check_primary(study: Study, runs: Sequence[Run]) -> None:
    """A task's subtasks are not known until it is read, so any is let through."""
    if not study.primary:
        return
    patterns = {
        re.escape(metric).replace(
            r"\*", f"(.+/)?({'|'.join(_MEASURES)})" if isinstance(node.step, ScoreTask) else ".+"
        ): metric.replace("*", "accuracy")
        for run in runs
        for metric, node in run.evals.items()
        if not (along_the_way(metric) or is_for_tuning(metric))
    }
    for name in study.primary:
        if not any(re.fullmatch(pattern, name) for pattern in patterns):
            message = f"no run ends with a metric '{name}'. {hint(name, patterns.values())}"
            raise study.template.document.error(("primary",), message)
