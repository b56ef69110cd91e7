"""What a transform is: a pure function from a document to the examples that are trained on."""

import hashlib
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from mixlab.data.languages import language_of
from mixlab.data.reading.records import Document
from mixlab.data.tokenizers.conventions import Control
from mixlab.settings import Method, Whole

Part = str | Control


class Example(NamedTuple):
    """Texts are encoded one by one. EOS follows the last."""

    parts: Sequence[Part]
    unscored: int = 0
    """How many of the first parts bear no loss."""


class TransformResult(NamedTuple):
    examples: list[Example]
    applied: bool = True
    """False if the document lacked what the transform needs: a grammar, or a field."""


class Transform(Method):
    seed: Whole = 0
    """Its draws depend on this and the document's text alone, so every run sees the same."""

    uses_controls: ClassVar[bool] = False
    """If not, it gives one example of one text, and other transforms may follow it."""
    controls: ClassVar[tuple[Control, ...]] = tuple(Control)
    """Those that it may use, if it uses any."""
    cuts_text: ClassVar[bool] = False
    """Its examples' texts are cut out of the document, so no space may be put before them."""
    stays_whole: ClassVar[bool] = False
    """An example of several parts teaches nothing if it is cut, so each must fit one sequence."""

    @property
    def quoted_fields(self) -> tuple[str, ...]:
        """The fields of a record whose values it puts into the text."""
        return ()

    def for_context(self, context: int, bytes_per_token: float) -> Self:
        """For one whose examples stay whole: itself, sized so that they are likely to fit."""
        return self

    def smaller(self) -> Self:
        """Itself with smaller examples, for a document in which one did not fit after all."""
        return self

    @abstractmethod
    def apply(
        self, document: Document, language: str | None, draw: random.Random
    ) -> TransformResult:
        """Use only `draw.random()`: Python keeps no other stable."""


def apply_transforms(
    document: Document, transforms: Sequence[Transform], stated: str | None, counts: Counter[str]
) -> list[Example]:
    """Counts under each kind the documents that it could apply to."""
    examples = [Example([document.text])]
    if not transforms:
        return examples
    language = language_of(document, stated)
    raw = hashlib.sha256(document.text.encode()).hexdigest()
    for transform in transforms:
        (text,) = examples[0].parts
        draw = random.Random(f"{transform.kind}/{transform.seed}/{raw}")
        examples, applied = transform.apply(document._replace(text=str(text)), language, draw)
        counts[transform.kind] += applied
    return examples


def random_below(draw: random.Random, end: int) -> int:
    return int(draw.random() * end)
