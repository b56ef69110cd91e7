"""Drop the documents that an opt-out list names."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from mixlab.data.cleaning.cleaner import Judge, ListCleaner, Verdict
from mixlab.data.cleaning.string_lists import read_strings
from mixlab.data.reading.records import Document, first_field
from mixlab.data.sources.locations import SourceFile
from mixlab.storage.memo import memoized

_OWNERS = ("repo_name", "repo", "repository", "max_stars_repo_name")


def _normalize(name: object) -> str:
    text = re.sub(r"^\w+://|^www\.|(?<=://)www\.", "", str(name).strip().lower())
    return unicodedata.normalize("NFC", text).rstrip("/").removesuffix(".git")


def _read_names(files: Sequence[SourceFile]) -> set[str]:
    return {_normalize(re.sub(r"(^|\s)#.*", "", text)) for text in read_strings(files)}


def _names(document: Document) -> Iterator[str]:
    """Yield every name of a document, and each folder, owner and domain above those names."""
    url, owner = first_field(document.fields, ("url",)), first_field(document.fields, _OWNERS)
    own = first_field(document.fields, ("id",))
    for name in map(_normalize, filter(None, (document.id, own, document.repository, owner, url))):
        parts = name.split("/")
        yield from ("/".join(parts[:n]) for n in range(1, len(parts) + 1))
    labels = re.split("[/:?#]", _normalize(url or ""))[0].split(".")
    yield from (".".join(labels[n:]) for n in range(len(labels)))


class OptOut(ListCleaner):
    """Drops as `opt_out` the documents that the files name. Each line has a document's id, a
    folder, a repository, its owner, or the domain or start of a `url`. `#` starts a comment."""

    kind: Literal["opt_out"] = "opt_out"

    forbids: ClassVar[bool] = True

    def files_key(self, files: Sequence[SourceFile]) -> str:
        """Mark a list with names that are not ASCII, which the first release could miss."""
        key = super().files_key(files)
        is_ascii = memoized(f"ascii names/{key}", lambda: "".join(_read_names(files)).isascii())
        return key if is_ascii else f"{key}+nfc"

    def prepare(self, files: Sequence[SourceFile], folder: Path) -> list[str]:
        names = _read_names(files)
        listed = names | {re.sub(r"^(github|gitlab)\.com/", "", name) for name in names}
        (folder / "opt-out.json").write_text(json.dumps(sorted(listed - {""})))
        return []

    def judge(self, folder: Path) -> Judge:
        listed = set(json.loads((folder / "opt-out.json").read_text()))

        def verdict(document: Document, _: str | None) -> Verdict:
            return next((("opt_out", name) for name in _names(document) if name in listed), None)

        return verdict
