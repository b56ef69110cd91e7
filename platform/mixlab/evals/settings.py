"""The evaluations that a study can ask for."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mixlab.errors import InputError
from mixlab.evals.compressors import AnyCompressor
from mixlab.evals.fake_quant import Quantization
from mixlab.evals.items import Item, Task
from mixlab.evals.prompts import derive_seed
from mixlab.evals.tasks import TASKS, AnyTask, expand_task
from mixlab.evals.tasks.file import TaskFile
from mixlab.evals.tasks.kind import Bpb
from mixlab.inference.decoding import DEFAULT_DECODING, AnyDecoding
from mixlab.model.extensions import Adapter
from mixlab.model.policies import AnyPolicy
from mixlab.settings import Count, FirstFormat, Flag, Real, Settings, Text, Whole, error_at
from mixlab.train.settings import Precision, TrainSettings

MAX_CHECKPOINTS = 100


class Scoring(Settings):
    """How a task is put to a model."""

    shots: Whole = Field(default=0, le=10_000)
    """Examples before each item, drawn by the seed."""
    limit: Count | None = None
    """Score only so many items of each subtask: a random sample, the same for every run."""
    sample: Annotated[Flag, FirstFormat(False)] = True
    """With `limit`: `false` takes the first items instead."""
    cache: AnyPolicy | None = None
    """A cache policy, for a model with full attention."""
    compress: AnyCompressor | None = None
    """A prompt compressor, for each item's context."""
    context: Count | None = Field(default=None, le=2**20)
    """The most tokens of an item. By default the model's context."""
    generate: Flag = True
    """`false` scores tasks with written answers by likelihood alone, which is much faster."""
    max_tokens: Count | None = Field(default=None, le=2**20)
    """The most to write. By default half as much again as the task's longest answer, plus 16."""
    temperature: Real = Field(default=0, ge=0)
    """Of written answers. 0 takes the likeliest token."""
    decoding: AnyDecoding = DEFAULT_DECODING
    """The decoding method of generated answers: `sample`, or the kind of a plug-in."""
    seed: Whole | None = None
    """Of examples, generated items, sampling, random eviction and the order of fine-tuning. By
    default the run's."""

    def select_items(self, task: Task) -> Sequence[Item]:
        if not self.sample:
            return task.items[: self.limit]
        drawn = sorted(range(len(task.items)), key=partial(derive_seed, "sample"))[: self.limit]
        return [task.items[number] for number in sorted(drawn)]

    @property
    def is_random(self) -> bool:
        return bool(self.shots or self.temperature or (self.cache and self.cache.is_random))


class FineTuning(TrainSettings):
    """The model learns with a fresh optimizer, and with loss on the answers alone. This has
    the keys of `train` too, but does not inherit their values."""

    steps: Count = Field(default=10_000, le=10**8)
    """Updates."""
    batch: Count = Field(default=32, le=2**20)
    """Pairs per step."""
    lr: Real = Field(default=1e-3, gt=0)
    """The peak learning rate. A model `from` elsewhere, or one of over 100M parameters, takes 3e-5,
    and an adapter on it 3e-4."""
    adapter: Adapter | None = None
    """Learn only this, as a phase can."""

    @model_validator(mode="after")
    def _warms_up(self) -> Self:
        try:
            self.check_warmup(self.steps)
        except InputError as error:
            raise error_at(("warmup",), str(error)) from None
        return self


def default_name(task: object) -> str:
    """Takes a task as it is written, which may yet prove wrong."""
    given = expand_task(task)
    if not isinstance(given, Mapping):
        return str(getattr(given, "title", "task"))
    if (
        given.get("kind") in ("file", "splits")
        and isinstance(path := given.get("path"), str)
        and path
    ):
        return TaskFile(path=path).title
    return str(given.get("kind")) if str(given.get("kind")) in TASKS.members else "task"


class Evaluation(Scoring):
    """One entry of `evals`. A bare string is its `task`."""

    task: AnyTask = Bpb()
    """A kind below, a task's name, or the path of a file or folder."""
    name: Text = "bpb"
    """By default its task's. Its metrics are `NAME/MEASURE`, and its settings `evals.NAME.KEY`."""
    finetune: FineTuning | None = None
    """Fine-tune a copy of the model on the task's training split first. A task of `splits` always
    does."""
    quantize: Quantization | None = None
    """Score the model with fewer bits, after any fine-tuning: `w8`, `w4`, `w8a8`, or settings."""
    precision: Precision = "auto"
    """In which the model is scored. `auto` is bf16 on a GPU that has it and fp32 elsewhere."""
    max_bytes: Count = 10**6
    """For `bpb`: the most held-out text to score, per source."""
    leaks: Literal["skip", "score"] = "skip"
    """What to do with held-out text and items that the study's training text repeats. `score` is
    for studies of memorisation."""
    too_long: Literal["refuse", "skip"] = "refuse"
    """What to do if under 90% of the items fit the context, or none of a subtask. `skip` scores
    those that fit."""
    every: Count | None = None
    """Also score after every so many steps, as `METRIC/step-N`, up to 100 times. The training
    must keep those weights, so a change here trains again."""

    @model_validator(mode="before")
    @classmethod
    def _long_form(cls, value: Any) -> Any:
        value = {"task": value} if isinstance(value, str) else value
        if isinstance(value, Mapping):
            task = expand_task(value.get("task", "bpb"), tuned=value.get("finetune") is not None)
            return {"name": default_name(task), **value, "task": task}
        return value

    @model_validator(mode="after")
    def _settings_apply_to_the_task(self) -> Self:
        for key in Evaluation.model_fields:
            if key not in ("task", "name") and self.is_set(key) and (why := self.task.refusal(key)):
                raise error_at((key,), why)
        return self

    def is_set(self, key: str) -> bool:
        usual = (Evaluation.model_fields[key].default, Evaluation.first_format(key))
        return getattr(self, key) not in usual

    @property
    def scoring(self) -> Scoring:
        given = {name: getattr(self, name) for name in Scoring.model_fields}
        return Scoring(**given | {"sample": self.sample and self.limit is not None})
