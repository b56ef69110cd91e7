"""The `pretrained` tokenizer kind, which pins a `tokenizer.json` by its digest."""

import json
import unicodedata
from pathlib import Path
from typing import Literal, Self

from mixlab.data.sources.locations import FileFinder
from mixlab.data.tokenizers.library import LibraryTokenizer
from mixlab.data.tokenizers.published import PIECE, TokenizerFile, find_tokenizer_file
from mixlab.data.tokenizers.tokenizer import Tokenizer, TokenizerKind
from mixlab.errors import InputError
from mixlab.files import json_digest
from mixlab.settings import Text, Whole

_PROBE = "Café  naïve\n\tif (x_1 >= 0x2F) {}\n\n世界 Привет \N{OTTER}."


class Pretrained(TokenizerKind):
    """An existing tokenizer. One that loses text, as BERT's and T5's do, is refused."""

    kind: Literal["pretrained"] = "pretrained"
    name: Text
    """A Hugging Face name with an optional `@REVISION`, a folder, or a `tokenizer.json`."""
    eos: Whole | None = None
    """The id that ends a document. The default is the tokenizer's own, or else a new entry."""

    _published: TokenizerFile

    def pin(self, locate: FileFinder) -> Self:
        return self.pin_to(find_tokenizer_file(self.name, locate))

    def pin_to(self, published: TokenizerFile) -> Self:
        eos = next(id_ for id_ in (self.eos, published.eos, published.entries) if id_ is not None)
        if eos > published.entries:
            raise InputError(f"`eos` is past its {published.entries:,} entries. Correct it.")
        rebuilt = f"+{json_digest(published.rebuilt)}" if published.rebuilt else ""
        pinned = self.model_copy(update={"name": published.digest + rebuilt, "eos": eos})
        pinned._published = published
        return pinned

    @property
    def entries(self) -> int:
        return max(self._published.entries, (self.eos or 0) + 1)

    @property
    def typical_bytes_per_token(self) -> float:
        return 4.0

    @property
    def adds_space(self) -> bool:
        return self._published.adds_space

    @property
    def has_byte_fallback(self) -> bool:
        return self._published.has_byte_fallback

    @property
    def named_controls(self) -> dict[str, int]:
        return dict(self._published.controls)

    def build(self, corpora: object, folder: Path) -> list[str]:
        (folder / "tokenizer.json").write_text(self._published.text(), encoding="utf-8")
        (folder / "entries.json").write_text(json.dumps(self.entries))
        tokenizer = self.load(folder)
        back = unicodedata.normalize("NFC", tokenizer.decode(tokenizer.encode(_PROBE)))
        if back.strip() != _PROBE:
            raise InputError(
                f"this tokenizer loses text, which would flatter its bits per byte: {_PROBE!r} "
                f"comes back as {back!r}. Use a byte-level one."
            )
        return []

    def load(self, folder: Path) -> Tokenizer:
        assert self.eos is not None
        entries = json.loads((folder / "entries.json").read_text())
        described = (folder / "tokenizer.json").read_text(encoding="utf-8")
        tokenizer = LibraryTokenizer(described, self.eos, entries, PIECE)
        # Shards made by this file have the same ids.
        tokenizer.origin = self.name.partition("+")[0]
        return tokenizer
