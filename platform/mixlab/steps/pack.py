"""Arranges a source's tokenized documents into rows of one context."""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from mixlab.data.packed import Packed, StoredRows, Stream, write_rows
from mixlab.data.packers import PACKERS, AnyPacker
from mixlab.data.packers.packer import Arranger, Entry
from mixlab.data.shards import Shards
from mixlab.steps.parts import total
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Product, Stored


class _Member(NamedTuple):
    """One shard of a pool."""

    first: int
    tokens: int
    names: Stored
    documents: Stored | None


def _texts(members: list[_Member]) -> Iterator[str]:
    from mixlab.data.documents import stored_columns

    for member in (member for member in members if member.documents):
        with member.names.file() as names, member.documents.file() as documents:  # type: ignore[union-attr]
            rows, texts = stored_columns(names, "row")[0], stored_columns(documents, "text")[0]
        # The chunks that a transform made of one document share its text.
        yield from (texts[row].as_py() for row in rows.to_pylist())


def _arrange(
    packer: Arranger,
    context: int,
    members: list[_Member],
    share: tuple[int, int],
    name: int,
    folder: Path,
) -> Product:
    from mixlab.data.documents import stored_columns

    entries, (part, parts) = [], share
    for member in members:
        with member.names.file() as path:
            columns = [c.to_pylist() for c in stored_columns(path, *Entry._fields[1:]).columns]
        listed = map(Entry, range(member.first, member.first + len(columns[0])), *columns)
        entries += [e for e in listed if zlib.crc32(e.repository.encode()) % parts == part]
    rows = packer.arrange(entries, _texts(members), context)
    return Product(facts=write_rows(rows, folder / f"rows-{name:06d}.safetensors"))


def _pools(packer: Arranger, members: list[_Member]) -> list[tuple[list[_Member], tuple[int, int]]]:
    """Each with the share of its members' repositories that is its own."""
    tokens = sum(member.tokens for member in members)
    count = -(-tokens // packer.pool_size)
    if packer.by_repository:
        return [(members, (part, count)) for part in range(count)]
    pools: dict[int, list[_Member]] = {}
    before = 0
    for member in members:
        pools.setdefault(before * count // tokens, []).append(member)
        before += member.tokens
    return [(pool, (0, 1)) for pool in pools.values()]


def _cut_by_streaming(members: list[_Member], context: int) -> int:
    from mixlab.data.documents import stored_columns

    cut = before = 0
    for member in members:
        with member.names.file() as path:
            lengths = stored_columns(path, "tokens")[0].to_numpy()
        ends = before + np.cumsum(lengths)
        cut += int(((ends - lengths) // context != (ends - 1) // context).sum())
        before += member.tokens
    return cut


class Pack(Step):
    kind: ClassVar[str] = "pack"

    packer: AnyPacker
    context: int

    @property
    def reads_text(self) -> bool:
        return isinstance(self.packer, Arranger) and self.packer.reads_text

    def run(self, work: Work) -> Product:
        tokens, documents = work.inputs["tokens"], work.inputs.get("documents")
        with tokens.only(["index.json"]).opened() as folder:
            shards = Shards(folder)
        members = [
            _Member(
                int(first),
                shard.tokens,
                tokens.only([f"names-{shard.name}.parquet"]),
                documents and documents.only([f"train-{shard.name}.parquet"]),
            )
            for first, shard in zip(shards.first_documents, shards.listed, strict=False)
        ]
        if isinstance(packer := self.packer, Arranger):
            pools = enumerate(_pools(packer, members))
            tasks = [partial(_arrange, packer, self.context, *pool, name) for name, pool in pools]
            work.parts.keep(parts := work.parts.do("arrange", tasks, shards.tokens))
            rows, cut = total(parts, "rows"), total(parts, "cut")
            padding = rows * self.context - shards.tokens
        else:
            rows, padding = shards.tokens // self.context, 0
            cut = _cut_by_streaming(members, self.context)
        facts = {"rows": rows, "padding": padding, "documents_cut": cut}
        return Product(facts=facts | {"packer": packer.model_dump(mode="json")})


def open_packed(tokens: Path, rows: Path, pack: Stored, context: int, seed: int) -> Packed:
    if isinstance(PACKERS.parse(pack.facts["packer"]), Arranger):
        return StoredRows(Shards(tokens), context, seed, rows)
    return Stream(Shards(tokens), context, seed)
