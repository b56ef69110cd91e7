"""Find and inspect a pretrained `tokenizer.json` in a folder, in S3 or on the Hub."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mixlab.data.formats.json_text import parse_object
from mixlab.data.sources.folders import UnsafeFileError
from mixlab.data.sources.locations import FileFinder, SourceFile, content_digest
from mixlab.data.tokenizers.conventions import CONTROL_NAMES, FIM, FIM_NAMES, MARKERS
from mixlab.data.tokenizers.library import LibraryTokenizer, adds_space
from mixlab.errors import InputError
from mixlab.storage.memo import memoized

PIECE = 1 << 20
MAX_BYTES = 200 * 10**6
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@(refs/(pr|convert)/)?[\w.%-]+)?")
USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class TokenizerFile(NamedTuple):
    """A pretrained `tokenizer.json`, with the facts about it that planning needs."""

    file: SourceFile
    digest: str
    entries: int
    eos: int | None
    """The id that ends a document, or None if the tokenizer's files do not name one."""
    adds_space: bool
    has_byte_fallback: bool
    controls: tuple[tuple[str, int], ...]
    """The names and ids of the control tokens in the vocabulary."""
    rebuilt: str | None = None
    """The JSON of the tokenizer that transformers builds from the file, if it encodes differently.
    """

    def text(self) -> str:
        if self.rebuilt:
            return self.rebuilt
        if content_digest([self.file]) != self.digest:
            raise InputError(f"{self.file.path} changed after planning. Run the study again.")
        return read_file_text(self.file)

    def load(self, eos: int | None) -> LibraryTokenizer:
        if (eos := self.eos if eos is None else eos) is None:
            raise InputError(f"{self.file.path} does not say which id ends a document. Set `eos`.")
        return _load(self, eos)


@lru_cache(maxsize=2)
def _load(published: TokenizerFile, eos: int) -> LibraryTokenizer:
    return LibraryTokenizer(published.text(), eos, max(published.entries, eos + 1), PIECE)


def read_file_text(file: SourceFile) -> str:
    if file.size > MAX_BYTES:
        raise InputError(f"{file.path} is over {MAX_BYTES // 10**6} MB. Name a tokenizer.json.")
    with file.path.open("rb") as opened:
        return opened.read().decode("utf-8-sig", "replace")


def repository_files(name: str, locate: FileFinder) -> dict[str, SourceFile]:
    """Return a model's files by name. An `owner/model` that is not a path is sought on the Hub."""
    try:
        files = locate(name)
    except UnsafeFileError:
        raise
    except InputError:
        if not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
            raise
        files = locate(f"hf://models/{name}")
    return {file.name: file for file in files}


def read_json_object(file: SourceFile) -> dict[str, Any]:
    if (value := parse_object(read_file_text(file))) is None:
        raise InputError(f"{file.path} is not a JSON object. Copy it again.")
    return value


def pick_tokenizer_json(name: str, files: dict[str, SourceFile]) -> SourceFile:
    if (file := files.get("") or files.get("tokenizer.json")) is None:
        raise InputError(
            f"{name} has no tokenizer.json. Save one with transformers' `save_pretrained`."
        )
    return file._replace(name="", repository="")


def find_tokenizer_file(name: str, locate: FileFinder) -> TokenizerFile:
    """Find a tokenizer and take its file as it is, for a new model or for reading token shards."""
    by_name = repository_files(name, locate)
    file, config = pick_tokenizer_json(name, by_name), by_name.get("tokenizer_config.json")
    digest, eos_name = content_digest([file]), _named_eos(config) if config else None

    def traits() -> dict[str, Any]:
        return tokenizer_traits(parse_tokenizer(file), [eos_name], fim_names=FIM_NAMES[:1])

    return build_tokenizer_file(file, digest, memoized(f"traits/{digest}/{eos_name!r}", traits))


def build_tokenizer_file(file: SourceFile, digest: str, traits: dict[str, Any]) -> TokenizerFile:
    return TokenizerFile(file, digest, **traits)._replace(
        controls=tuple(traits["controls"].items())
    )


def _named_eos(config: SourceFile) -> str | None:
    token: Any = read_json_object(config).get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def parse_tokenizer(file: SourceFile) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(read_file_text(file))
    except Exception as error:  # The library raises a bare Exception.
        raise InputError(f"{file.path} is not a tokenizer.json ({error}). Name one.") from None


def tokenizer_traits(
    own: Any, eos_names: Sequence[str | None], fim_names: Sequence[Sequence[str]] = FIM_NAMES
) -> dict[str, Any]:
    """Return, as JSON data, the fields of `TokenizerFile` that come from the loaded tokenizer."""
    ids, spec = own.get_vocab(), json.loads(own.to_str())
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    controls: dict[str, int] = {}
    for members, spellings in ((FIM, fim_names), (MARKERS, [CONTROL_NAMES[len(FIM) :]])):
        if names := next((each for each in spellings if added.keys() >= {*each}), None):
            controls |= {m.name: added[name] for m, name in zip(members, names, strict=True)}
    return {
        "entries": max(ids.values(), default=0) + 1,
        "eos": next((ids[name] for name in (*eos_names, *USUAL_EOS) if name in ids), None),
        "adds_space": adds_space(spec),
        "has_byte_fallback": bool(spec["model"].get("byte_fallback")),
        "controls": controls,
    }
