"""What a cleaner is. Rules judge each document, then duplicates go, and the rest is redacted."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from mixlab.data.reading.records import Document
from mixlab.data.sources.locations import SourceFile
from mixlab.settings import Method, Text, as_list

Verdict = tuple[str, str] | None
"""Why a document goes, as a word and a detail. None keeps it."""
Judge = Callable[[Document, str | None], Verdict]
"""Takes a document and its programming language, which is None for prose."""


class Cleaner(Method):
    forbids: ClassVar[bool] = False
    """What it drops may not be used at all, so no arm's tokenizer or scores get it either."""

    @property
    def redacts(self) -> bool:
        return type(self).redact is not Cleaner.redact

    @property
    def screens(self) -> bool:
        """Whether it applies to the text that all arms share, too."""
        return self.forbids or self.redacts

    def judge(self, folder: Path) -> Judge | None:
        """`folder` has what `prepare` wrote."""
        return None

    def redact(self, text: str) -> tuple[str, int]:
        """Also says in how many places."""
        return text, 0


class ListCleaner(Cleaner):
    """One that reads files of the user's. Its key has their content, and not their names."""

    files: Annotated[tuple[Text, ...], BeforeValidator(as_list), Field(min_length=1)]
    """Files, folders or globs, as a source's `path` names them."""

    @abstractmethod
    def prepare(self, files: Sequence[SourceFile], folder: Path) -> list[str]:
        """Writes what `judge` needs, once for all shards. Returns notes for the user."""
