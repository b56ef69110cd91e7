"""Refuses a setting that is written and then takes effect in no run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixlab.planning.graph import Run
from mixlab.planning.train_planner import PlannedPhase
from mixlab.steps.models.train import Train
from mixlab.study.arms import BaseConfig
from mixlab.study.phases import MAIN, phase_key_path
from mixlab.study.problems import SettingProblem


class _SettingUse(NamedTuple):
    """Whether one run uses the setting at a path, and the reason to give if no run does."""

    place: tuple[str | int, ...]
    effective: bool
    why_not: str


def _sources(run: Run) -> Iterator[_SettingUse]:
    for name, source in run.arm.settings.corpora.items():
        for key in (key for key in ("clean", "transforms", "packing") if getattr(source, key)):
            why = "it applies to training, and no run trains on this source. Give that a share."
            screens = key == "clean" and all(cleaner.screens for cleaner in source.clean)
            yield _SettingUse(("sources", name, key), screens or bool(run.tokens[name]), why)


def _training(run: Run) -> Iterator[_SettingUse]:
    settings = run.arm.settings
    trained = [phase for phase in run.phases.values() if isinstance(phase.step, Train)]
    for key in settings.model_fields_set & {"train", "packing"}:
        if getattr(settings, key) != type(settings).model_fields[key].default:
            why = "no run trains. Add a `mixture`, or give a fine-tune its own `finetune` settings."
            yield _SettingUse((key,), bool(trained), why)
    heirs_of: dict[str, list[PlannedPhase]] = {name: [] for name in run.phases}
    for phase in trained:
        for ancestor in phase.path:
            heirs_of[ancestor.name].append(phase)
    for name, heirs in heirs_of.items():
        own = settings.phases.get(name)
        if heirs and (own.packing if own else "packing" in settings.model_fields_set):
            sources = (settings.sources[source] for phase in heirs for source in phase.chains)
            why = "every source that it would pack has a `packing` of its own. Keep one of the two."
            yield _SettingUse(
                (*phase_key_path(name), "packing"), not all(s.packing for s in sources), why
            )
        if heirs and (own.train.get("final_lr") if own else settings.train.final_lr) is not None:
            recipes = (phase.step.recipe for phase in heirs if isinstance(phase.step, Train))
            falls = any(r.schedule.remaining(1) < 1 or r.last_lr == r.lr for r in recipes)
            why = "the schedule holds the rate to the end. Remove this, or let it decay."
            yield _SettingUse((*phase_key_path(name), "train", "final_lr"), falls, why)


def _attention(run: Run) -> Iterator[_SettingUse]:
    layout = run.arm.settings.model.attention
    if "window" in layout.model_fields_set and layout.kind == "window" and MAIN in run.phases:
        contexts = [phase.step.model.context for phase in run.phases.values()]
        contexts += [each.context or 0 for each in run.arm.settings.evals]
        narrow = layout.model_dump()["window"] < max(contexts)
        why = "it spans the whole context, so this is full attention. Lower it."
        yield _SettingUse(("model", "attention", "window"), narrow, why)


def _evals(run: Run) -> Iterator[_SettingUse]:
    end = max(phase.step.end for phase in run.phases.values())
    for number, evaluation in enumerate(run.arm.settings.evals):
        if evaluation.every:
            why = f"a run has only {end:,} step(s), so none is scored along the way. Lower it."
            yield _SettingUse(("evals", number, "every"), evaluation.every < end, why)


def check_unused(runs: Sequence[Run], base: BaseConfig) -> None:
    """Refuse a setting that takes effect in no run, given one run of each arm."""
    kinds = (_sources, _training, _attention, _evals)
    uses = [(use, run) for run in runs for kind in kinds for use in kind(run)]
    effective = {use.place for use, _ in uses if use.effective}
    for use, run in (pair for pair in uses if pair[0].place not in effective):
        problem = SettingProblem(use.place, f"this has no effect: {use.why_not}")
        raise base.error(problem, run.arm.overrides)
