"""What a kind of task is."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from mixlab.data.reading.records import Document
from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.evals.items import Judge, Task
from mixlab.settings import Method, Text

MAX_TEXT = 20 * 10**6


class TaskKind(Method):
    scores_text: ClassVar[bool] = False
    """Its answers are taken from a corpus, which must therefore have no copy in training."""

    @property
    def title(self) -> str:
        """What its evaluation is called by default."""
        return self.kind


class Bpb(TaskKind):
    """Bits per byte on each source's held-out documents, as `NAME/SOURCE`."""

    kind: Literal["bpb"] = "bpb"


class Materials(NamedTuple):
    documents: Sequence[Document]
    tokenizer: Tokenizer
    context: int
    """The most tokens that the model reads."""
    draw: np.random.RandomState

    def characters_in(self, text: str, tokens: int) -> int:
        """How much of the text's start fits in so many tokens."""
        ids = self.tokenizer.encode(text[: 16 * max(0, tokens)])[: max(0, tokens)]
        return len(self.tokenizer.decode(ids).rstrip("\ufffd"))


class GeneratedTask(TaskKind):
    """One whose items are made to fit a model's context, from a seed."""

    judge: ClassVar[Judge | None] = None
    """Of the task that it builds, if that is always the same."""

    @property
    def sets_length(self) -> bool:
        """Whether its items may be longer than the context."""
        return bool(getattr(self, "lengths", None) or getattr(self, "length", None))

    @abstractmethod
    def build(self, materials: Materials) -> Task: ...


class CorpusTask(GeneratedTask):
    text: Text | None = None
    """A source's name or a path. Of a source or a `builtin:` corpus only the held-out documents
    are used. By default the study's first source, or `builtin:prose`."""


def limit_text(documents: Iterable[Document]) -> list[Document]:
    taken, size = [], 0
    for document in documents:
        taken.append(document._replace(text=document.text[:MAX_TEXT]))
        if (size := size + len(document.text)) >= MAX_TEXT:
            break
    return taken
