"""From one arm's settings and a seed to the steps that make and score its model."""

from dataclasses import dataclass
from functools import cached_property

from mixlab.data.sources import Source, find_files
from mixlab.errors import InputError, MixlabError, UnavailableError
from mixlab.files import json_digest
from mixlab.steps.bpb import ScoreBpb
from mixlab.steps.documents import Documents, content_digest
from mixlab.steps.step import Node, Step
from mixlab.steps.tokenize import Tokenize
from mixlab.steps.tokenizer import BuildTokenizer
from mixlab.steps.train import Train, tokens_role
from mixlab.study.arms import Arm
from mixlab.study.loading import Study
from mixlab.study.problems import Problem


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    name: str
    arm: Arm
    seed: int
    training: Train
    train: Node
    trained_on: list[str]
    """The names of the sources that `train` knows by number."""
    documents: dict[str, Node]
    evals: dict[str, Node]
    """By metric."""

    @cached_property
    def id(self) -> str:
        return json_digest([self.train.key, sorted(node.key for node in self.evals.values())])[:16]

    @property
    def tokens(self) -> dict[str, int]:
        quotas = dict(zip(self.trained_on, self.training.quotas, strict=True))
        context = self.training.model.context
        return {name: quotas.get(name, 0) * context for name in self.arm.settings.sources}

    def basis(self, metric: str) -> str:
        """What tells the text that a metric is scored on from any other."""
        node = self.evals[metric]
        return json_digest([node.inputs["documents"].key, node.step.model_dump()])[:16]


class Graph:
    """A study's steps, each once, in an order in which they can run."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.nodes: dict[str, Node] = {}
        self._documents: dict[Source, Documents] = {}

    def _add(self, step: Step, inputs: dict[str, Node], label: str) -> Node:
        node = Node(step, inputs, label)
        return self.nodes.setdefault(node.key, node)

    def blame(self, arm: Arm, place: tuple[str, ...], error: Exception | str) -> InputError:
        return self.study.template.error(Problem(place, str(error), False), arm.overrides)

    def _read(self, arm: Arm, name: str) -> Documents:
        source = arm.settings.sources[name]
        if source not in self._documents:
            try:
                files = find_files(source.path, self.study.folder, self.study.roots)
                content = content_digest(files)
            except UnavailableError:
                raise
            except (MixlabError, OSError) as error:
                raise self.blame(arm, ("sources", name), error) from None
            self._documents[source] = Documents(
                content=content, reading=source.reading, files=files
            )
        return self._documents[source]

    def runs(self, arm: Arm, seeds: tuple[int, ...]) -> list[Run]:
        settings = arm.settings
        steps = {name: self._read(arm, name) for name in settings.sources}
        documents = {name: self._add(step, {}, f"read {name}") for name, step in steps.items()}
        # Sources are ordered by what they hold, so neither names nor the file's order matter.
        shares = settings.mixture.fractions()
        order = sorted(
            steps, key=lambda n: (steps[n].content, str(steps[n].reading.field), shares.get(n, 0))
        )
        corpora = order if settings.tokenizer.learned else []
        tokenizer = self._add(
            BuildTokenizer(tokenizer=settings.tokenizer),
            {f"documents/{i}": documents[name] for i, name in enumerate(corpora)},
            f"tokenizer {settings.tokenizer.kind}",
        )
        model = settings.model.resolve(settings.tokenizer.entries)
        try:
            quotas = settings.mixture.quotas(order, model.context, settings.train.batch)
        except InputError as error:
            raise self.blame(arm, ("mixture", "shares"), error) from None
        quotas = {name: quota for name, quota in quotas.items() if quota}
        tokens = {
            tokens_role(i): self._add(
                Tokenize(),
                {"documents": documents[name], "tokenizer": tokenizer},
                f"tokenize {name}",
            )
            for i, name in enumerate(quotas)
        }

        runs = []
        for seed in seeds:
            name = f"{arm.name} seed={seed}"
            step = Train(
                model=model, recipe=settings.train, quotas=tuple(quotas.values()), seed=seed
            )
            train = self._add(step, tokens, f"train {name}")
            evals = {
                f"{evaluation.name}/{source}": self._add(
                    ScoreBpb(max_bytes=evaluation.max_bytes, model=model),
                    {"model": train, "tokenizer": tokenizer, "documents": held_out},
                    f"score {evaluation.name}/{source} {name}",
                )
                for evaluation in settings.evals
                for source, held_out in documents.items()
            }
            runs.append(Run(name, arm, seed, step, train, list(quotas), documents, evals))
        return runs
