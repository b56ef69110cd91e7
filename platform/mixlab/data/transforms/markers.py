"""Training-time markers, after D'souza et al. (arXiv 2506.14702)."""

import math
import random
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mixlab.data.reading.records import Document, look_up
from mixlab.data.tokenizers.conventions import MARKERS, Control
from mixlab.data.transforms.transform import Example, Part, Transform, TransformResult
from mixlab.settings import Flag, Real, Text, as_list


def _block(tags: list[str]) -> list[Part]:
    return [Control.MARKERS, " ".join(tags), Control.END_MARKERS] if tags else []


class Markers(Transform):
    """Starts each document with its tags, such as `lang=fr`. Before those, and outside the loss,
    come its prompt if it has one, and a random subset of the tags, as a user might give them."""

    kind: Literal["markers"] = "markers"
    fields: Annotated[tuple[Text, ...], BeforeValidator(as_list)] = ()
    """The fields of each record that become tags."""
    tags: dict[Annotated[str, Field(pattern=r"^\w{1,64}$")], Text] = Field(default_factory=dict)
    """The tags that every document gets, such as `{domain: code}`."""
    length: Flag = False
    """Whether to add a tag with the length in characters, rounded down to a power of two."""
    prompt: Text | None = None
    """The field with the prompt to which the text is the answer, of up to 4,096 characters."""
    drop_all: Real = Field(default=0.5, ge=0, le=1)
    """The share of documents with no tags on the prompt's side."""
    drop_each: Real = Field(default=0.5, ge=0, le=1)
    """The chance that each tag is left off the prompt's side in the other documents."""

    uses_controls: ClassVar[bool] = True
    controls: ClassVar[tuple[Control, ...]] = MARKERS

    @model_validator(mode="after")
    def _has_tags(self) -> Self:
        if not (self.fields or self.tags or self.length):
            raise ValueError("it has no tags. Set `fields`, `tags` or `length`.")
        return self

    @property
    def quoted_fields(self) -> tuple[str, ...]:
        return (*self.fields, self.prompt) if self.prompt else self.fields

    def apply(
        self, document: Document, language: str | None, rng: random.Random
    ) -> TransformResult:
        values = {name: look_up(document.fields, name) for name in self.fields} | self.tags
        if self.length:
            values["length"] = 2 ** int(math.log2(max(1, len(document.text))))
        tags = [f"{name}={value}" for name, value in sorted(values.items()) if value is not None]
        hinted = rng.random() >= self.drop_all
        hints = [tag for tag in tags if hinted and rng.random() >= self.drop_each]
        prompt = look_up(document.fields, self.prompt) if self.prompt else ""
        given = [str(prompt or ""), *_block(hints)]
        example = Example([*given, *_block(tags), document.text], unscored=len(given))
        return TransformResult([example], applied=len(tags) == len(values) and prompt is not None)
