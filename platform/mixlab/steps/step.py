"""What a step is, and how it gets its key."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic_core import to_jsonable_python

from mixlab.cluster.resources import Capacity, Resources
from mixlab.files import json_digest
from mixlab.settings import Method, Settings
from mixlab.steps.parts import Parts
from mixlab.storage.artifacts import ArtifactHandle, StepOutput
from mixlab.train.checkpoints import Checkpoints
from mixlab.train.compute import Compute

GUARDS = ("leaks", "check")
"""The roles of inputs that change no result when they find nothing."""
_SCALARS = {int, float, str, bool, type(None)}


@dataclass(frozen=True)
class StepContext:
    """What one attempt at a step is given."""

    inputs: Mapping[str, ArtifactHandle]
    folder: Path
    """Empty. What the step writes here is its output."""
    checkpoints: Checkpoints
    """They outlive the attempt, until one succeeds."""
    parts: Parts
    compute: Compute
    resources: Resources
    send: Callable[[dict[str, Any]], None]
    """Reports progress."""
    hardware: dict[str, Any] = field(default_factory=dict)
    """The step adds what it ran on, for the record."""


class Step(Settings):
    """A kind of step, with the settings that decide its output.

    Planning builds these, so their modules import heavy libraries inside `run`.
    """

    kind: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when a change alters this kind's results, so that cached steps run again."""
    is_guard: ClassVar[bool] = False
    """It passes on its one input, less what the study's other arms keep out of it."""

    def resources(self, compute: Compute, capacity: Capacity) -> Resources:
        return Resources()

    @abstractmethod
    def run(self, work: StepContext) -> StepOutput | None:
        """Of several workers, all but the first return None."""


@dataclass(frozen=True, eq=False)
class Node:
    """A step in a plan, joined to the steps that it reads."""

    step: Step
    inputs: Mapping[str, "Node"]
    label: str
    stored_key: str | None = None
    """The key under which the first format stored this work, if that is not its own."""

    @cached_property
    def key(self) -> str:
        inputs = {role: node.key for role, node in self.inputs.items()}
        return self.stored_key or step_key(self.step, inputs)

    @cached_property
    def own_key(self) -> str:
        """Its key without its guards, which depend on the study's other arms."""
        if self.step.is_guard:
            (source,) = self.inputs.values()
            return source.own_key
        if not self.has_guards:
            return self.key
        inputs = {role: node.own_key for role, node in self.inputs.items() if role not in GUARDS}
        return step_key(self.step, inputs)

    @property
    def has_guards(self) -> bool:
        """Itself, or in a step that it reads."""
        return any(role in GUARDS or node.own_key != node.key for role, node in self.inputs.items())


def step_key(step: Step, inputs: dict[str, str], settings: object = None) -> str:
    """Takes its inputs' keys. `settings` takes the place of the step's own `key_fields`."""
    return json_digest([step.kind, step.version, settings or key_fields(step), inputs])[:24]


@cache
def _keyed_fields(kind: type[Settings]) -> list[tuple[str, object]]:
    """Each with its value in the first format."""
    fields = kind.model_fields.items()
    return [(name, kind.first_format(name)) for name, declared in fields if not declared.exclude]


def key_fields(value: object, *, whole: bool = False) -> object:
    """Settings as plain data, without those that behave as in the first stored format.

    Defaults play no part, so neither adding a setting nor mending a default changes the key of
    work that would run as it did before. A plug-in has all its values, and the digest of its code.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, tuple | list):
        return [key_fields(item, whole=whole) for item in value]
    if isinstance(value, dict):
        return {name: key_fields(item, whole=whole) for name, item in value.items()}
    if not isinstance(value, Settings):
        return to_jsonable_python(value) if whole else value
    kept: dict[str, object] = {}
    if isinstance(value, Method) and value.code_digest:
        kept["code digest"], whole = value.code_digest, True
    for name, first in _keyed_fields(type(value)):
        item = getattr(value, name)
        if whole or (item is not first and item != first) or _revised(item):
            kept[name] = key_fields(item, whole=whole)
    if isinstance(value, Method):
        kept |= {"kind": value.kind, "version": value.version}
    return kept


def plugin_digests(value: object) -> dict[str, str]:
    """The digest of each plug-in's code among some settings, by its class's full name."""
    found = {}
    if isinstance(value, Method) and value.code_digest:
        found[f"{type(value).__module__}:{type(value).__qualname__}"] = value.code_digest
    if isinstance(value, Settings):
        fields = type(value).model_fields
        value = tuple(item for name, item in value if not fields[name].exclude)
    for item in value if isinstance(value, tuple) else ():
        found |= plugin_digests(item)
    return found


def _revised(value: object) -> bool:
    """Whether a default holds a method whose results have changed since its first version."""
    if type(value) in _SCALARS or not isinstance(value, Settings):
        return False
    is_revised = isinstance(value, Method) and value.version > 1
    return is_revised or any(map(_revised, vars(value).values()))
