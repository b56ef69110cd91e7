"""How a source's files are read."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from mixlab.settings import Count, Flag, Settings, Text, Whole

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "numpy", "megatron"]


class Reading(Settings):
    """The settings that decide a source's documents, and which of them are held out."""

    format: Literal["auto", Format] = "auto"
    """`auto` goes by each file's first bytes, and then its name. `text` makes each file one
    document."""
    field: Text | None = None
    """The key or column with the text. By default `text` or `content`, in any case, or else a
    conversation such as `messages`. A dot leads into a nested record."""
    encoding: Text = "utf-8"
    """The encoding of files that have no byte-order mark."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """Between a table's cells. By default the one in its header: comma, semicolon, tab or bar."""
    skip_broken: Flag = False
    """Count and record a broken record or a cut archive, instead of stopping at it."""
    repository: Text | None = None
    """The field that names a record's repository, or `folder` for each top-level folder. Git
    checkouts are found without it. Repositories are held out whole."""
    tokenizer: Text | None = None
    """For shards of tokens: the Hugging Face name, folder or `tokenizer.json` that made them."""
    eos: Whole | None = None
    """For shards of tokens: the id that ends a document. By default the tokenizer's."""
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """For shards of tokens that have neither a header nor an index: the type of their ids."""
    shard_bytes: Count | None = Field(default=None, ge=1000, le=10**9)
    """The text in each unit of parallel work. By default a 1,024th of the source's size on disk,
    between 4 and 128 MB."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'. Try utf-8, cp1252 or utf-16.") from None
        return codecs.lookup(name).name

    def shard_size(self, on_disk: int) -> int:
        return self.shard_bytes or min(max(on_disk // 1024, 4 * 10**6), 128 * 10**6)
