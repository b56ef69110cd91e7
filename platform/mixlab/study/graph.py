"""From one arm's settings and a seed to the steps that make and score its models."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from mixlab.data.mixture import divide
from mixlab.data.tokenizers.tokenizer import Control
from mixlab.errors import InputError
from mixlab.evals.settings import MAX_CHECKPOINTS
from mixlab.files import json_digest
from mixlab.steps.bpb import ScoreBpb
from mixlab.steps.step import Node, Step
from mixlab.steps.train import Before, Train
from mixlab.study.arms import Arm
from mixlab.study.loading import Study
from mixlab.study.phases import MAIN, Stage, place_of
from mixlab.study.preparation import Chain, Preparation


@dataclass(frozen=True)
class Training:
    """One phase of a run."""

    name: str
    parent: "Training | None"
    step: Train
    node: Node
    sources: list[str]
    """The names of the sources that its step knows by number."""
    chains: dict[str, Chain]
    """Of the sources that it trains on."""
    max_epochs: float

    @property
    def path(self) -> list["Training"]:
        return [*(self.parent.path if self.parent else []), self]

    @property
    def tokens(self) -> dict[str, int]:
        quotas = zip(self.sources, self.step.quotas, strict=True)
        return {name: quota * self.step.model.context for name, quota in quotas if quota}

    @property
    def read(self) -> Counter[str]:
        """Tokens by its end, its ancestors' included."""
        return sum((Counter(phase.tokens) for phase in self.path), Counter())


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    name: str
    arm: Arm
    seed: int
    phases: dict[str, Training]
    """Parents first, so the last is a leaf."""
    documents: dict[str, Node]
    evals: dict[str, Node]
    """By metric."""

    @property
    def last(self) -> Training:
        return next(reversed(self.phases.values()))

    @property
    def train(self) -> Node:
        return self.last.node

    @property
    def nodes(self) -> list[Node]:
        return [*(phase.node for phase in self.phases.values()), *self.evals.values()]

    @cached_property
    def id(self) -> str:
        return json_digest(sorted({node.key for node in self.nodes}))[:16]

    @property
    def tokens(self) -> dict[str, int]:
        """Over all phases."""
        phases = self.phases.values()
        return {name: sum(p.tokens.get(name, 0) for p in phases) for name in self.documents}

    def basis(self, metric: str) -> str:
        """What tells the text that a metric is scored on from any other."""
        node = self.evals[metric]
        settings = node.step.model_dump(exclude={"step"})
        return json_digest([node.inputs["documents"].key, settings])[:16]


class Graph:
    """A study's steps, each once, in an order in which they can run."""

    def __init__(self, study: Study, *, to_run: bool) -> None:
        self.study = study
        self.nodes: dict[str, Node] = {}
        self.preparation = Preparation(study, self._add, to_run=to_run)

    def _add(self, step: Step, inputs: dict[str, Node], label: str) -> Node:
        node = Node(step, inputs, label)
        return self.nodes.setdefault(node.key, node)

    def runs(self, arm: Arm, seeds: tuple[int, ...]) -> list[Run]:
        documents = self.preparation.documents(arm)
        tokenizer, entries = self.preparation.tokenizer(arm, documents)
        planned: dict[str, Training] = {}
        for name, stage in arm.settings.stages().items():
            parent = planned.get(stage.parent or "")
            planned[name] = self._plan(arm, name, stage, parent, documents, tokenizer, entries)

        runs = []
        for seed in seeds:
            title = f"{arm.name} seed={seed}"
            phases: dict[str, Training] = {}
            for name, phase in planned.items():
                parent = phase.parent and phases[phase.parent.name]
                step = phase.step.model_copy(update={"seed": seed})
                inputs = {**phase.node.inputs, **({"parent": parent.node} if parent else {})}
                label = f"train {title}" + ("" if name == MAIN else f" phase={name}")
                node = self._add(step, inputs, label)
                phases[name] = replace(phase, parent=parent, step=step, node=node)
            evals = {
                metric: self._add(
                    step,
                    {"model": model, "tokenizer": tokenizer, "documents": documents[source]},
                    f"score {metric} {title}",
                )
                for metric, step, model, source in _evaluations(arm, phases)
            }
            runs.append(Run(title, arm, seed, phases, documents, evals))
        return runs

    def _plan(
        self,
        arm: Arm,
        name: str,
        stage: Stage,
        parent: Training | None,
        documents: dict[str, Node],
        tokenizer: Node,
        entries: int,
    ) -> Training:
        """A phase for any seed. Its node is in no graph, and only holds the inputs."""
        context, blaming = stage.model.context, self.preparation.blaming
        with blaming(arm, *place_of(name), "mixture", "shares"):
            quotas = _quotas(arm, stage, documents)
        chains = {
            source: self.preparation.chain(
                arm, source, documents[source], tokenizer, stage.packing, context
            )
            for source in quotas
        }
        sources = list(dict.fromkeys([*(parent.sources if parent else []), *quotas]))
        transforms = (t for source in sources for t in arm.settings.sources[source].transforms)
        controls = len(Control) if any(t.uses_controls for t in transforms) else 0
        recipe, before = stage.train, Before()
        if parent:
            earlier = parent.step
            rate = earlier.recipe.rate(earlier.steps - 1, earlier.steps, earlier.before.rate)
            rate = float(f"{rate:.12g}")  # a cosine's last digit may differ between machines
            with blaming(arm, "phases", name, "train"):
                recipe = stage.recipe_after(rate)
            before = Before(
                steps=earlier.end,
                read=tuple(parent.read[source] for source in sources),
                rate=rate,
                same_optimizer=recipe.optimizer.kind == earlier.recipe.optimizer.kind,
            )
        step = Train(
            model=stage.model.resolve(entries + controls),
            recipe=recipe,
            quotas=tuple(quotas.get(source, 0) for source in sources),
            seed=0,
            before=before,
        )
        with blaming(arm, "evals"):
            wanted = {n for e in arm.settings.evals for n in _checkpoints(e.every, step.end)}
        step = step.model_copy(
            update={"snapshots": tuple(sorted(n for n in wanted if n > before.steps))}
        )
        inputs: dict[str, Node] = {}
        for source, chain in chains.items():
            number = sources.index(source)
            inputs |= {f"tokens/{number}": chain.tokens, f"rows/{number}": chain.rows}
        node = Node(step, inputs, "")
        return Training(name, parent, step, node, sources, chains, stage.mixture.max_epochs)


def _quotas(arm: Arm, stage: Stage, documents: dict[str, Node]) -> dict[str, int]:
    """Sequences from each corpus that gives any, with mixes divided among their parts."""
    sources, shares = arm.settings.sources, stage.mixture.fractions()

    def rank(name: str) -> tuple[str, float, str]:
        """Sources are ordered by what they hold, so neither names nor the file's order matter."""
        if mix := sources[name].mix:
            return json_digest(sorted((rank(part), str(mix[part])) for part in mix)), 0, ""
        done = repr(
            [(m.kind, m.version) for m in (*sources[name].clean, *sources[name].transforms)]
        )
        return documents[name].key, float(shares.get(name, 0)), done

    order, context = sorted(sources, key=rank), stage.model.context
    todo = list(stage.mixture.quotas(order, context, stage.train.batch).items())
    quotas: Counter[str] = Counter()
    for name, quota in todo:
        if quota and sources[name].mix:
            todo += divide(quota, sources[name].mix, order, context).items()
        else:
            quotas[name] += quota
    return {name: quotas[name] for name in order if quotas[name]}


def _checkpoints(every: int | None, end: int) -> range:
    steps = range(every or end, end, every or end)
    if len(steps) > MAX_CHECKPOINTS:
        raise InputError(
            f"`every: {every}` makes {len(steps):,} checkpoints, and a run may have "
            f"{MAX_CHECKPOINTS}. Raise it."
        )
    return steps


def _evaluations(
    arm: Arm, phases: dict[str, Training]
) -> Iterator[tuple[str, ScoreBpb, Node, str]]:
    """Each metric with its step, model and source. With several leaves, each names its own."""
    parents = {phase.parent.name for phase in phases.values() if phase.parent}
    leaves = [phase for phase in phases.values() if phase.name not in parents]
    for leaf in leaves:
        for evaluation in arm.settings.evals:
            for at in (leaf.step.end, *_checkpoints(evaluation.every, leaf.step.end)):
                phase = next(phase for phase in leaf.path if at <= phase.step.end)
                inside = at if at < phase.step.end else None
                step = ScoreBpb(max_bytes=evaluation.max_bytes, step=inside, model=phase.step.model)
                for source in arm.settings.corpora:
                    parts = [leaf.name] * (len(leaves) > 1) + [evaluation.name, source]
                    parts += [f"step-{at}"] * (at < leaf.step.end)
                    yield "/".join(parts), step, phase.node, source
