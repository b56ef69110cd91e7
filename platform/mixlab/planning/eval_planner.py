"""The steps that score a run's models, and the tasks that they read."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from mixlab.data.sources.locations import SourceFile, content_digest
from mixlab.data.sources.task_catalogue import CatalogueFile
from mixlab.errors import InputError, hint
from mixlab.evals.formats import FORMATS
from mixlab.evals.idle import ineffective_settings
from mixlab.evals.items import GENERATIVE_JUDGES
from mixlab.evals.metrics import TUNING
from mixlab.evals.settings import Evaluation, FineTuning, Scoring
from mixlab.evals.tasks.file import TaskFile
from mixlab.evals.tasks.first_release import was_misjudged
from mixlab.evals.tasks.influence import Influence
from mixlab.evals.tasks.kind import Bpb, CorpusTask, GeneratedTask
from mixlab.evals.tasks.splits import Splits
from mixlab.model.architecture import Architecture
from mixlab.planning.conventions import apply_conventions
from mixlab.planning.data_planner import DataPlanner
from mixlab.planning.device import TargetDevice
from mixlab.planning.leak_planner import LeakPlanner
from mixlab.planning.model_changes import add_adapter, has_new_weights
from mixlab.planning.train_planner import PlannedPhase, TrainPlanner, checkpoint_steps
from mixlab.steps.evals.bpb import ScoreBpb
from mixlab.steps.evals.check import CheckTask
from mixlab.steps.evals.finetune import FineTune
from mixlab.steps.evals.influence import UNTRACEABLE, FitCurvature, SourceInfluence, TraceInfluence
from mixlab.steps.evals.score import InferenceStep, ModelStep, ScoreTask
from mixlab.steps.evals.task import MakeTask
from mixlab.steps.evals.training_sequences import phase_role
from mixlab.steps.models.train import Train
from mixlab.steps.step import Node, Step
from mixlab.storage.memo import memoized
from mixlab.study.arms import Arm
from mixlab.study.baselines import ArmIndex
from mixlab.study.schema import Randomness
from mixlab.variables import variables


class _Subject(NamedTuple):
    """One state of a run's weights."""

    phase: PlannedPhase
    step: int | None
    """If it is not the phase's last."""
    prefix: str
    suffix: str


class _File(NamedTuple):
    step: MakeTask
    judges: list[str]
    misjudged: bool


class _Task(NamedTuple):
    node: Node
    judges: list[str] | None
    """Of its subtasks, if they are known before it is made."""
    misjudged: bool = False
    """Whether the first release may have scored it wrongly."""

    @property
    def is_code(self) -> bool:
        return "code" in (self.judges or ())

    def is_written(self, scoring: Scoring) -> bool | None:
        """Whether the model writes answers to it, if that is known."""
        if scoring.generate and self.judges is None:
            return None
        judges = {*(self.judges or ())} - (set() if variables().run_code else {"code"})
        return scoring.generate and bool(judges & {*GENERATIVE_JUDGES})


def _subjects(phases: dict[str, PlannedPhase], every: int | None) -> Iterator[_Subject]:
    """With several leaves, each names its own metrics."""
    parents = {phase.parent.name for phase in phases.values() if phase.parent}
    parents |= {branch.name for phase in phases.values() for branch in phase.branches}
    leaves = [phase for phase in phases.values() if phase.name not in parents]
    for leaf in leaves:
        for at in (leaf.step.end, *checkpoint_steps(every, leaf.step.end)):
            phase = next(phase for phase in leaf.path if at <= phase.step.end)
            yield _Subject(
                phase,
                at if at < phase.step.end else None,
                f"{leaf.name}/" * (len(leaves) > 1),
                f"/step-{at}" * (at < leaf.step.end),
            )


def _is_called(arm: Arm, name: str) -> bool:
    """By its entry of `arms`, or by a value or kind that it was given."""
    values = (v.get("kind") if isinstance(v, dict) else v for v in arm.values.values())
    return arm.group == name or (arm.group is None and name in values)


class EvalPlanner:
    def __init__(
        self,
        preparation: DataPlanner,
        trainings: Callable[[Arm], TrainPlanner],
        device: TargetDevice,
    ) -> None:
        self.preparation, self.trainings, self.device = preparation, trainings, device
        self._in_use: set[tuple[str, str]] = set()
        """The settings, with their evaluation's name, for which some arm has a use."""
        self._called = cache(self._find_called)
        self._targets: dict[tuple[int, int, str], list[Node]] = {}
        self.leaks = LeakPlanner(preparation, [*map(trainings, preparation.study.arms)])

    def _add(
        self,
        phase: PlannedPhase,
        step: Step,
        inputs: dict[str, Node],
        label: str,
        writes: bool | None = False,
    ) -> Node:
        """Adds a step that works on this phase's model."""
        if isinstance(step, ModelStep):
            step = apply_conventions(step, phase.conventions, inputs, writes)
        if isinstance(step, InferenceStep) and (node := Node(step, inputs, label)).has_guards:
            step = step.model_copy(update={"own_key": node.own_key})
        return self.preparation.add(step, inputs, label)

    def of(self, arm: Arm, seed: int) -> dict[str, Node]:
        """By metric, with a * for the measure where a step gives several."""
        found: dict[str, Node] = {}
        for number, evaluation in enumerate(arm.settings.evals):
            with self.preparation.errors_at(arm, "evals", number):
                found |= self._scores(arm, seed, evaluation)
                self._refuse_idle(evaluation)
        if arm.tuned:
            like = next((e for e in arm.settings.evals if isinstance(e.task, Bpb)), Evaluation())
            same = like.model_dump(include={"max_bytes", "precision", "leaks"})
            tuning = Evaluation(name=TUNING, **same)
            found |= self._scores(arm, seed, tuning, half=0)
        return found

    def _idle(self, evaluation: Evaluation) -> dict[str, str]:
        kind, judges = evaluation.task, None
        if isinstance(kind, TaskFile):
            judges = self.preparation.once(kind, partial(self._steps, kind))[""].judges
        elif isinstance(kind, GeneratedTask) and kind.judge:
            judges = [kind.judge]
        return ineffective_settings(
            evaluation.scoring, judges, draws=not isinstance(kind, TaskFile)
        )

    def _refuse_idle(self, evaluation: Evaluation) -> None:
        """A setting that one arm has no use for may be there for another."""
        for key, cause in self._idle(evaluation).items():
            if (evaluation.name, key) in self._in_use:
                continue
            evals = (each for arm in self.preparation.study.arms for each in arm.settings.evals)
            alike = (e for e in evals if e.name == evaluation.name and getattr(e, key) is not None)
            if all(key in self._idle(each) or not each.is_set(key) for each in alike):
                raise InputError(f"`{key}` has no effect on {evaluation.name}: {cause}. Remove it.")
            self._in_use.add((evaluation.name, key))

    def _check(self, score: ScoreTask, inputs: dict[str, Node], what: str) -> Node:
        """A sample stands for its whole task, which is therefore what must fit."""
        asked = score.scoring
        scoring = Scoring(
            shots=asked.shots,
            limit=None if asked.sample else asked.limit,
            sample=False,
            compress=asked.compress,
            context=asked.context or score.model.context,
            seed=asked.seed if asked.shots else None,
        )
        needed = {role: n for role, n in inputs.items() if role in ("task", "tokenizer", "leaks")}
        step = CheckTask(scoring=scoring, skips_long=score.skips_long)
        return self.preparation.add(step, needed, f"check {what}")

    def _scores(
        self, arm: Arm, seed: int, evaluation: Evaluation, half: int = 1
    ) -> dict[str, Node]:
        searches = evaluation.leaks == "skip"
        made, found = self.trainings(arm), {}
        for subject in _subjects(made.of(seed), evaluation.every):
            add = partial(self._add, subject.phase)
            model, name = subject.phase.step.model, subject.prefix + evaluation.name
            inputs = {"model": subject.phase.node, "tokenizer": made.tokenizer}
            if isinstance(evaluation.task, Bpb):
                step = ScoreBpb(
                    max_bytes=evaluation.max_bytes,
                    half=half if arm.tuned else None,
                    quantize=evaluation.quantize,
                    precision=self.device.precision_of(evaluation.precision),
                    step=subject.step,
                    model=model,
                )
                wanted = evaluation.max_bytes * (2 if arm.tuned else 1)
                leaks = self.leaks.of_held_out(made.documents, wanted) if searches else None
                for source, read in made.documents.items():
                    documents = self.leaks.scored(read)
                    metric, texts = f"{name}/{source}{subject.suffix}", {"documents": documents}
                    if leaks:
                        texts["leaks"] = leaks
                        number = [*leaks.inputs.values()].index(documents)
                        step = step.model_copy(update={"source": number})
                    label = f"score {metric} {arm.name} seed={seed}"
                    found[metric] = add(step, inputs | texts, label)
                continue
            if isinstance(evaluation.task, Influence):
                whose = f"{arm.name} seed={seed}"
                found |= self._influence(evaluation.task, subject.phase, inputs, name, whose)
                continue
            step_at, own_seed = subject.step, seed if evaluation.seed is None else evaluation.seed
            tasks = self._tasks(arm, evaluation, evaluation.context or model.context, own_seed)
            if "/train" in tasks:
                recipe, learned = evaluation.finetune or FineTuning(), tasks.pop("/train").node
                start, model = model, add_adapter(model, model, recipe.adapter)
                fixed = arm.settings.randomness if evaluation.seed is None else Randomness()
                init, order = (own_seed if n is None else n for _, n in fixed)
                tuning = FineTune(
                    recipe=self.device.resolve(recipe),
                    seed=order,
                    init=init if init != order and has_new_weights(model, start) else None,
                    step=step_at,
                    model=model,
                )
                label = f"finetune {name}{subject.suffix} {arm.name} seed={seed}"
                tuned, step_at = add(tuning, inputs | {"task": learned}, label), None
                inputs |= {"model": tuned, "learned": learned}
            for split, task in tasks.items():
                label = f"score {name}{split}{subject.suffix} {arm.name} seed={seed}"
                scoring, more = self._scoring(arm, seed, evaluation, task, model, step_at)
                if searches and isinstance(evaluation.task, TaskFile | Splits):
                    what = evaluation.name + split
                    leaks = self.leaks.of_task(task.node, inputs.get("learned"), what)
                    more |= {"leaks": leaks} if leaks else {}
                kind = evaluation.task
                if not isinstance(kind, GeneratedTask) or kind.sets_length or evaluation.compress:
                    check = self._check(scoring, inputs | more, evaluation.name + split)
                    # As an input it gives a new key, but leaves the run its id.
                    more |= {"check": check} if task.misjudged or scoring.was_unchecked else {}
                metric = f"{name}{split}/*{subject.suffix}"
                found[metric] = add(
                    scoring, inputs | more, label, task.is_written(evaluation.scoring)
                )
        return found

    def _influence(
        self, kind: Influence, phase: PlannedPhase, inputs: dict[str, Node], name: str, whose: str
    ) -> dict[str, Node]:
        add, trained = partial(self._add, phase), inputs
        path = [(each.step, each.node) for each in phase.path if isinstance(each.step, Train)]
        if not path:
            raise InputError("influence is traced to what mixlab trained on. Add a `mixture`.")
        if any(each.branches for each in phase.path) or not phase.step.model.is_plain:
            raise InputError(UNTRACEABLE)
        inputs = inputs | {
            phase_role(number, role): source
            for number, (_, node) in enumerate(path)
            for role, source in node.inputs.items()
            if role != "parent"
        }
        on = {"trainings": tuple(step for step, _ in path), "model": phase.step.model}
        if kind.method == "ekfac":
            fitting = FitCurvature.model_validate(on | {"sequences": kind.fit})
            inputs = inputs | {"curvature": add(fitting, inputs, f"curvature {whose}")}
        ((task, *_),) = self.preparation.once(kind.file, partial(self._steps, kind.file)).values()
        step = TraceInfluence.model_validate(
            on | {"tracing": kind.tracing, "queries": kind.queries}
        )
        trace = add(step, inputs | {"task": add(task, {}, f"task {name}")}, f"trace {name} {whose}")
        return {f"{name}/*": trace} | {
            f"{name}/*/{source}": add(
                SourceInfluence(source=number),
                {"model": trained["model"], "influence": trace},
                f"score {name}/{source} {whose}",
            )
            for number, source in enumerate(phase.sources)
        }

    def _scoring(
        self,
        arm: Arm,
        seed: int,
        evaluation: Evaluation,
        posed: _Task,
        model: Architecture,
        step: int | None,
    ) -> tuple[ScoreTask, dict[str, Node]]:
        scoring, policy, task = evaluation.scoring, evaluation.cache, posed.node
        own_seed = seed if scoring.seed is None else scoring.seed
        inputs = {"task": task}
        if policy and policy.match:
            if (target := self._target(arm, evaluation)) is None:
                policy = None
            else:
                inputs["matched"] = self._matched(target, seed, evaluation, task)
                policy = policy.model_copy(update={"match": "matched"})  # no name is in a key
        if policy and model.attention.kind != "full":
            raise InputError(
                f"a cache policy needs full attention, and the arm '{arm.name}' has "
                f"{model.attention.kind}. Set evals.{evaluation.name}.cache only in the others."
            )
        scoring = scoring.model_copy(update={"cache": policy})
        scoring = scoring.model_copy(update={"seed": own_seed if scoring.is_random else None})
        run_code = posed.is_code and scoring.generate and variables().run_code
        made = ScoreTask(
            scoring=scoring,
            run_code=run_code,
            skips_long=evaluation.too_long == "skip",
            quantize=evaluation.quantize,
            precision=self.device.precision_of(evaluation.precision),
            step=step,
            model=model,
        )
        return made, inputs

    def _tasks(self, arm: Arm, evaluation: Evaluation, context: int, seed: int) -> dict[str, _Task]:
        """By what each adds to the evaluation's name: a split, or nothing."""
        kind, preparation, made = evaluation.task, self.preparation, self.trainings(arm)
        label = f"task {evaluation.name}"
        if isinstance(kind, TaskFile | Splits):
            steps = preparation.once(kind, partial(self._steps, kind))
            return {
                split: _Task(preparation.add(step, {}, label + split), judges, misjudged)
                for split, (step, judges, misjudged) in steps.items()
            }
        inputs, half = {"tokenizer": made.tokenizer}, None
        if isinstance(kind, CorpusTask):
            text = kind.text or next(iter(made.documents), "builtin:prose")
            documents = made.documents.get(text) or preparation.text(text)
            if kind.scores_text and evaluation.leaks == "skip":
                documents = self.leaks.source_like(documents)
                leaks = self.leaks.of_text(documents, evaluation.name)
                inputs |= {"leaks": leaks} if leaks else {}
            inputs["documents"] = self.leaks.scored(documents)
            kind, half = kind.model_copy(update={"text": "documents"}), 1 if arm.tuned else None
        step = MakeTask(task=kind, context=context, seed=seed, half=half)
        return {"": _Task(preparation.add(step, inputs, label), None)}

    def _steps(self, kind: TaskFile | Splits) -> dict[str, _File]:
        if isinstance(kind, TaskFile):
            return {"": self._read(kind, self.preparation.locate(kind.address))}
        files = kind.files(self.preparation.locate).items()
        steps = {f"/{role}": self._read(kind.reader(file), [file]) for role, file in files}
        if len({each.step.task for each in steps.values()}) < len(steps):
            raise InputError("two of its splits are the same file. Name another, or `null`.")
        return steps

    def _read(self, kind: TaskFile, files: Sequence[SourceFile]) -> _File:
        """A user's file is read now, so that a slip in it shows before anything is trained."""
        digests = {name: cls.code_digest for name, cls in FORMATS.members.items()}
        formats = {name: digest for name, digest in digests.items() if digest and not kind.format}
        pinned = kind.model_copy(update={"path": content_digest(files)})
        self.preparation.budget.read(pinned.path, pinned.model_dump_json())
        step = MakeTask(task=pinned, formats=formats, files=files)
        if isinstance(named := files[0].path, CatalogueFile):
            return _File(step, [named.judge], named.judge in ("greedy", "text", "number"))

        def look() -> tuple[list[str], bool, bool]:
            tasks, misread = kind.read_and_compare(files)
            return [task.judge for task in tasks.values()], misread, was_misjudged(tasks)

        judges, misread, misjudged = memoized(f"task file/{Node(step, {}, '').key}", look)
        return _File(step.model_copy(update={"reread": misread}), judges, misjudged)

    def _target(self, arm: Arm, evaluation: Evaluation) -> Arm | None:
        """The arm whose bytes it is to have. That arm itself is scored as it is."""
        if not (name := evaluation.cache and evaluation.cache.match):
            return None
        called = self._called(name)
        return None if arm.name in called.names else called.nearest(arm)

    def _find_called(self, name: str) -> ArmIndex:
        arms = self.preparation.study.arms
        called = [a for a in arms if a.name == name] or [a for a in arms if _is_called(a, name)]
        if not called:
            names = dict.fromkeys(other.group or other.name for other in arms)
            raise InputError(f"there is no arm '{name}' to match. {hint(name, names)}")
        return ArmIndex(called)

    def _matched(self, target: Arm, seed: int, ours: Evaluation, task: Node) -> Node:
        theirs = next((each for each in target.settings.evals if each.name == ours.name), None)
        if theirs and self._target(target, theirs):
            raise InputError(f"the arm '{target.name}' matches another itself. Name that one.")
        if (asked := (id(target), seed, ours.name)) not in self._targets:
            self._targets[asked] = [*self._scores(target, seed, theirs).values()] if theirs else []
        nodes = self._targets[asked]
        same = theirs and all(
            getattr(theirs, k) == getattr(ours, k) for k in ("limit", "sample", "shots", "leaks")
        )
        if not same or not (alike := [n for n in nodes if n.inputs.get("task") is task]):
            raise InputError(
                f"the arm '{target.name}' has no evaluation '{ours.name}' with these same items, "
                "so its bytes cannot be matched. Give both one task, `limit` and `shots`, and for "
                "a generated task one tokenizer and `context`."
            )
        return alike[0]
