"""Someone else's `tokenizer.json`: in a folder, in S3 or on the Hub."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from mixlab.data.locations import Locate, SourceFile, content_digest
from mixlab.data.tokenizers.library import LibraryTokenizer, adds_space
from mixlab.errors import InputError
from mixlab.storage.memo import remembered

PIECE = 1 << 20
MAX_BYTES = 200 * 10**6
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?")
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class Published(NamedTuple):
    file: SourceFile
    digest: str
    entries: int
    eos: int | None
    """None if its files do not say which token ends a document."""
    adds_space: bool
    has_byte_fallback: bool

    def text(self) -> str:
        if content_digest([self.file]) != self.digest:
            raise InputError(f"{self.file.path} changed after planning. Run the study again.")
        return _text(self.file)

    def load(self, eos: int | None) -> LibraryTokenizer:
        if (eos := self.eos if eos is None else eos) is None:
            raise InputError(f"{self.file.path} does not say which id ends a document. Set `eos`.")
        return _loaded(self, eos)


@lru_cache(maxsize=2)
def _loaded(published: Published, eos: int) -> LibraryTokenizer:
    return LibraryTokenizer(published.text(), eos, max(published.entries, eos + 1), PIECE)


def _text(file: SourceFile) -> str:
    if file.size > MAX_BYTES:
        raise InputError(f"{file.path} is over {MAX_BYTES // 10**6} MB. Name a tokenizer.json.")
    with file.path.open("rb") as opened:
        return opened.read().decode("utf-8-sig", "replace")


def repository_files(name: str, locate: Locate) -> dict[str, SourceFile]:
    """By their names. A name such as `owner/model` that is no path is looked for on the Hub."""
    try:
        files = locate(name)
    except InputError:
        if not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
            raise
        files = locate(f"hf://models/{name}")
    return {file.name: file for file in files}


def json_object(file: SourceFile) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(_text(file)), dict):
            return value
    raise InputError(f"{file.path} is not a JSON object. Copy it again.")


def find_published(name: str, locate: Locate) -> Published:
    by_name = repository_files(name, locate)
    if (file := by_name.get("") or by_name.get("tokenizer.json")) is None:
        raise InputError(
            f"{name} has no tokenizer.json. Save one with transformers' `save_pretrained`."
        )
    file, config = file._replace(name="", repository=""), by_name.get("tokenizer_config.json")
    digest, eos_name = content_digest([file]), _named_eos(config) if config else None
    traits = remembered(f"tokenizer/{digest}/{eos_name!r}", lambda: _traits(file, eos_name))
    return Published(file, digest, *traits)


def _named_eos(config: SourceFile) -> str | None:
    token: Any = json_object(config).get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def _traits(file: SourceFile, eos_name: str | None) -> tuple[int, int | None, bool, bool]:
    import tokenizers

    try:
        own = tokenizers.Tokenizer.from_str(_text(file))
    except Exception as error:  # the library raises no narrower kind
        raise InputError(f"{file.path} is not a tokenizer.json ({error}). Name one.") from None
    ids, described = own.get_vocab(), json.loads(own.to_str())
    eos = next((ids[name] for name in (eos_name, *_USUAL_EOS) if name in ids), None)
    fallback = bool(described["model"].get("byte_fallback"))
    return max(ids.values(), default=0) + 1, eos, adds_space(described), fallback
