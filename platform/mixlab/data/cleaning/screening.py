"""Keep text that any arm redacts or may not use out of the tokenizer and the held-out scores."""

import hashlib
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mixlab.data.cleaning.cleaner import Cleaner, Judge, ListCleaner
from mixlab.data.cleaning.string_lists import list_digest
from mixlab.data.reading.records import Document
from mixlab.data.sources.locations import SourceFile
from mixlab.data.split import HoldOutRule, Splitter
from mixlab.errors import InputError
from mixlab.files import json_digest

ListFiles = Mapping[str, list[SourceFile]]
"""The files that cleaners read, by their `files_key`."""


def check_lists(lists: ListFiles) -> None:
    if not all(key.startswith(list_digest(files)) for key, files in lists.items()):
        raise InputError("a list changed after the study was planned. Run the study again.")


def load_judges(cleaners: Iterable[Cleaner], lists: ListFiles) -> list[Judge]:
    """Prepare the cleaners' filters in this process. Several cleaners may be of one kind."""
    judges: list[Judge] = []
    for cleaner in cleaners:
        with tempfile.TemporaryDirectory(prefix="mixlab-") as scratch:
            if isinstance(cleaner, ListCleaner):
                cleaner.prepare([f for each in cleaner.files for f in lists[each]], Path(scratch))
            judges += filter(None, [cleaner.judge(Path(scratch))])
    return judges


class Screener:
    """Drops the documents that any cleaner forbids, and removes the words that any would redact.

    No placeholder replaces those words, since only the arms that redact would have learned it.
    """

    def __init__(self, cleaners: Sequence[Cleaner], lists: ListFiles) -> None:
        self.cleaners = cleaners
        self.judges = load_judges((each for each in cleaners if each.forbids), lists)
        check_lists(lists)

    def allows(self, document: Document) -> bool:
        return not any(judge(document, None) for judge in self.judges)

    def screen(self, document: Document) -> str:
        """Return the document's screened text, which is empty if the document is dropped."""
        if not self.allows(document):
            return ""
        text = document.text
        for cleaner in self.cleaners:
            text = cleaner.redact(text)[0]
        if text == document.text:
            return text
        words = set(document.text.split())
        return re.sub(r"\S+", lambda word: word[0] if word[0] in words else "", text)

    def change_digests(self, documents: Iterable[Document], rule: HoldOutRule) -> tuple[str, str]:
        """Return digests of the changes to a source's training text and to its held-out text.

        The digest is empty for a side that does not change.
        """
        sides: tuple[list[str], list[str]] = ([], [])
        splitter, seen = Splitter(rule), set()
        for number, document in enumerate(documents):
            seen.add(is_held := next(splitter.assign(document))[0])
            if (text := self.screen(document)) != document.text:
                sides[is_held].append(f"{number} {hashlib.sha256(text.encode()).hexdigest()}")
        if len(seen) < 2:  # Another rule will split this source.
            sides = (both := [*sides[0], *sides[1]], both)
        train, held_out = (json_digest(side) if side else "" for side in sides)
        return train, held_out
