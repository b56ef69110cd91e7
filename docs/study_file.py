"""Prints the study file's reference page from the settings classes. `make docs` saves it."""

import inspect
import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from jinja2 import StrictUndefined, Template
from pydantic.fields import FieldInfo

from mixlab.data.cleaning import CLEANERS
from mixlab.data.mixture import Mixture
from mixlab.data.packers import PACKERS
from mixlab.data.sources.settings import Source
from mixlab.data.tokenizers import TOKENIZERS
from mixlab.data.transforms import TRANSFORMS
from mixlab.evals.answer_match import MATCH_SECONDS
from mixlab.evals.compressors import COMPRESSORS
from mixlab.evals.fake_quant import Quantization
from mixlab.evals.formats import FORMATS
from mixlab.evals.settings import MAX_CHECKPOINTS, Evaluation, FineTuning
from mixlab.evals.tasks import TASKS
from mixlab.model.architecture import SIZES, ModelSettings
from mixlab.model.extensions import Adapter, Merge
from mixlab.model.layouts import LAYOUTS
from mixlab.model.policies import POLICIES
from mixlab.model.policies.policy import Policy
from mixlab.settings import Family, Method, Settings, format_count
from mixlab.study import limits, parsing
from mixlab.study.phases import Phase
from mixlab.study.random_sweep import Draws, Range
from mixlab.study.schema import Design, NamedArm, Randomness, RunSettings
from mixlab.train.compute import Compute
from mixlab.train.optimizers import OPTIMIZERS
from mixlab.train.schedules import SCHEDULES
from mixlab.train.settings import TrainSettings

_WORDS = {int: "count", float: "number", str: "text", bool: "true or false", Any: "any value"}


def _type(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(parts[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in parts)
    if origin in (Union, UnionType):
        return " or ".join(_type(part) for part in parts if part is not NoneType)
    if origin is not None:
        return "mapping" if origin is dict else "list"
    return _WORDS.get(annotation) or ("kind" if issubclass(annotation, Method) else "mapping")


def _range(field: FieldInfo) -> str:
    """Of a count."""
    least, most = (
        next((b for m in field.metadata if (b := getattr(m, k, 0))), 0) for k in ("ge", "le")
    )
    if not (most and _type(field.annotation) == "count"):
        return ""
    return f", {least:,} to {most:,}" if least else f", up to {most:,}"


def _default(value: object) -> str:
    if isinstance(value, Method):
        return f"`{value.kind}`"
    if isinstance(value, tuple) and value:
        return f"`[{', '.join(str(getattr(item, 'name', item)) for item in value)}]`"
    if type(value) is int and value >= 10**5:
        return f"`{format_count(value)}`"
    if isinstance(value, str | int | float) and value != "":
        return f"`{value if isinstance(value, str) else json.dumps(value)}`"
    return ""


def table(*classes: type[Settings], without: type[Settings] = Settings) -> str:
    """`without` has keys that several classes share, and that are shown once."""
    fields = [item for cls in classes for item in cls.model_fields.items() if item[0] != "kind"]
    shared = {name: field.description for name, field in without.model_fields.items()}
    fields = [(name, field) for name, field in fields if shared.get(name) != field.description]
    rows = [
        f"| `{field.alias or name}` | {_type(field.annotation)}{_range(field)} "
        f"| {'required' if field.is_required() else _default(field.default)} "
        f"| {' '.join(str(field.description).split())} |"
        for name, field in sorted(fields, key=lambda item: not item[1].is_required())
    ]
    heading = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    return "\n".join(heading + rows) if rows else ""


def section(cls: type[Settings], without: type[Settings] = Settings) -> str:
    return f"{inspect.getdoc(cls)}\n\n{table(cls, without=without)}".strip()


def kinds(family: Family[Any], without: type[Settings] = Settings) -> str:
    return "\n\n".join(
        f"**`{kind}`.** {section(cls, without)}" for kind, cls in family.builtin.items()
    )


def reference_page() -> str:
    text = (Path(__file__).parent / "study_file.md.jinja").read_text()
    classes = (
        Compute,
        Design,
        Evaluation,
        Mixture,
        ModelSettings,
        NamedArm,
        TrainSettings,
        RunSettings,
    )
    page: str = Template(text, undefined=StrictUndefined).render(
        {
            cls.__name__: cls
            for cls in (
                *classes,
                Adapter,
                Draws,
                Merge,
                FineTuning,
                Phase,
                Policy,
                Quantization,
                Randomness,
                Range,
                Source,
            )
        },
        table=table,
        n="{:,}".format,
        parsing=parsing,
        limits=limits,
        MAX_CHECKPOINTS=MAX_CHECKPOINTS,
        MATCH_SECONDS=MATCH_SECONDS,
        section=section,
        kinds=kinds,
        CLEANERS=CLEANERS,
        COMPRESSORS=COMPRESSORS,
        FORMATS=FORMATS,
        LAYOUTS=LAYOUTS,
        POLICIES=POLICIES,
        TASKS=TASKS,
        PACKERS=PACKERS,
        SCHEDULES=SCHEDULES,
        TRANSFORMS=TRANSFORMS,
        OPTIMIZERS=OPTIMIZERS,
        TOKENIZERS=TOKENIZERS,
        sizes={
            name: (shape, format_count(ModelSettings(size=name).resolve(0).block_weights))
            for name, shape in SIZES.items()
        },
    )
    return page


if __name__ == "__main__":
    print(reference_page())
