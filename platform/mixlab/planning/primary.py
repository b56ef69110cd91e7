"""Checks a study's `primary` metrics against what its runs will measure."""

from collections.abc import Sequence

from mixlab.errors import hint
from mixlab.evals.metrics import DESCRIPTIVE, MEANS, is_for_tuning, parse_step_metric
from mixlab.planning.graph import Run
from mixlab.steps.evals.score import ScoreTask
from mixlab.study.loading import Study

_MEASURES = [name for name in (*MEANS, "bits_per_byte") if name not in DESCRIPTIVE]


def check_primary(study: Study, runs: Sequence[Run]) -> None:
    """Refuse a `primary` metric that no run will measure.

    Any subtask's name is accepted, since subtasks are not known until the task has been read.
    """
    if not study.primary:
        return
    is_task = {
        metric: isinstance(node.step, ScoreTask) and not node.step.task
        for run in runs
        for metric, node in run.evals.items()
    }
    metrics = [each for each in is_task if not (parse_step_metric(each) or is_for_tuning(each))]
    by_start: dict[str, list[str]] = {}
    for metric in metrics:
        by_start.setdefault(metric.partition("/")[0], []).append(metric)

    def matches(name: str, metric: str) -> bool:
        before, star, after = metric.partition("*")
        if not (star and name.startswith(before) and name.endswith(after)):
            return name == metric
        measure = name[len(before) : len(name) - len(after)]
        return measure.rpartition("/")[2] in _MEASURES if is_task[metric] else bool(measure)

    for name in dict.fromkeys(study.primary):
        if not any(matches(name, metric) for metric in by_start.get(name.partition("/")[0], ())):
            known = (metric.replace("*", "accuracy") for metric in metrics)
            message = f"no run ends with a metric '{name}'. {hint(name, known)}"
            raise study.base.document.error(("primary",), message)
