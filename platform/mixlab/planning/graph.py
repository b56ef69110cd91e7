"""From one arm's settings and a seed to the steps that make and score its models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from mixlab.evals.tasks.kind import Bpb
from mixlab.files import json_digest
from mixlab.planning.data_planner import DataPlanner
from mixlab.planning.device import TargetDevice
from mixlab.planning.eval_planner import EvalPlanner
from mixlab.planning.train_planner import PlannedPhase, TrainPlanner
from mixlab.steps.step import Node, Step
from mixlab.study.arms import Arm
from mixlab.study.limits import STEPS
from mixlab.study.loading import Study

INPUTS_PER_STEP = 32  # take as long to hash as a step's settings


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    name: str
    arm: Arm
    seed: int
    phases: dict[str, PlannedPhase]
    """Parents first, so the last is a leaf."""
    documents: dict[str, Node]
    tokenizer: Node
    evals: dict[str, Node]
    """By metric, with a * for the measure where a step gives several."""

    @property
    def last(self) -> PlannedPhase:
        return next(reversed(self.phases.values()))

    @property
    def train(self) -> Node:
        return self.last.node

    @property
    def nodes(self) -> list[Node]:
        return [*self.trainings, *self.evals.values()]

    @property
    def trainings(self) -> list[Node]:
        """Its phases, and then its fine-tunes."""
        scored = (node.inputs["model"] for node in self.evals.values())
        return list(dict.fromkeys([*(phase.node for phase in self.phases.values()), *scored]))

    @cached_property
    def id(self) -> str:
        leaky = (each.name for each in self.arm.settings.evals if each.leaks == "score")
        return json_digest(sorted({*(node.own_key for node in self.nodes), *leaky}))[:16]

    @property
    def tokens(self) -> dict[str, int]:
        """Over all phases."""
        phases = self.phases.values()
        return {name: sum(p.tokens.get(name, 0) for p in phases) for name in self.documents}

    def basis(self, metric: str) -> str | None:
        """What tells the text that a metric is scored on from any other. A task's step says that
        itself, once it knows which items fit."""
        if "documents" not in (node := self.evals[metric]).inputs:
            return None
        settings = node.step.model_dump(include={"max_bytes", "half"})
        texts = (node.inputs[role].key for role in ("documents", "leaks") if role in node.inputs)
        return json_digest([*texts, settings])[:16]


def _least_steps(arm: Arm, study: Study) -> int:
    settings, corpora = arm.settings, len(arm.settings.corpora)
    phases = 1 + sum(map(bool, settings.phases.values()))
    scores = sum(corpora if isinstance(each.task, Bpb) else 1 for each in settings.evals)
    return phases + len(study.seeds) * (phases + scores)


class StepGraph:
    """A study's steps, each once, in an order in which they can run."""

    def __init__(
        self, study: Study, device: TargetDevice, stored_keys: Mapping[str, str], *, to_run: bool
    ) -> None:
        self.study, self.device, self._stored_keys = study, device, stored_keys
        self.nodes: dict[str, Node] = {}
        self.preparation = DataPlanner(study, self._add, to_run=to_run)
        self.preparation.budget.require(STEPS, sum(_least_steps(a, study) for a in study.arms))
        self._planned: dict[int, TrainPlanner] = {}
        self._evaluations = EvalPlanner(self.preparation, self._trainings, device)

    def _add(self, step: Step, inputs: dict[str, Node], label: str) -> Node:
        self.preparation.budget.spend(STEPS, 1 + len(inputs) // INPUTS_PER_STEP)
        node = Node(step, inputs, label)
        if node.key in self._stored_keys:
            node = replace(node, stored_key=self._stored_keys[node.key])
        return self.nodes.setdefault(node.key, node)

    def _trainings(self, arm: Arm) -> TrainPlanner:
        if id(arm) not in self._planned:  # which holds on to the arm, and so to its id
            made, first = TrainPlanner(arm, self.preparation, self.device), self.study.arms[0]
            if self.study.match == "flops" and arm is not first:
                made = made.with_flops_of(self._trainings(first))
            self._planned[id(arm)] = made
        return self._planned[id(arm)]

    def runs(self, arm: Arm, seeds: tuple[int, ...]) -> list[Run]:
        made, scores = self._trainings(arm), self._evaluations.of
        return [
            Run(
                f"{arm.name} seed={seed}",
                arm,
                seed,
                made.of(seed),
                made.documents,
                made.tokenizer,
                scores(arm, seed),
            )
            for seed in seeds
        ]
