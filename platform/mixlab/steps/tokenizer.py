"""Builds a tokenizer. Its inputs are the documents that it learns from, if it learns."""

from collections.abc import Iterator
from typing import ClassVar

from mixlab.cluster.needs import Capacity, Needs
from mixlab.data.tokenizers import TOKENIZERS, AnyTokenizer
from mixlab.data.tokenizers.pretrained import Pretrained
from mixlab.data.tokenizers.tokenizer import Corpus, Tokenizer
from mixlab.steps.documents import shards_of
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Product, Stored
from mixlab.train.compute import Compute

SAMPLED_SHARDS = 32

_LOADED: dict[str, Tokenizer] = {}


def _corpus(documents: Stored, weight: float) -> Corpus:
    """Of a large source, only some evenly spaced shards are fetched."""
    from mixlab.data.documents import stored_columns, stored_documents

    shards, size = shards_of(documents), 0
    shards = shards[:: -(-len(shards) // SAMPLED_SHARDS)]
    for shard in shards:
        with shard.file() as path:
            size += int(stored_columns(path, "bytes")[0].to_numpy().sum())

    def texts() -> Iterator[str]:
        for shard in shards:
            with shard.file() as path:
                yield from (document.text for document in stored_documents(path))

    return Corpus(texts(), size, weight)


class BuildTokenizer(Step):
    kind: ClassVar[str] = "tokenizer"

    tokenizer: AnyTokenizer
    weights: tuple[float, ...] = ()
    """Of each input."""

    def needs(self, compute: Compute, capacity: Capacity) -> Needs:
        return Needs(local_files=isinstance(self.tokenizer, Pretrained))

    def run(self, work: Work) -> Product:
        corpora = [_corpus(*pair) for pair in zip(work.inputs.values(), self.weights, strict=True)]
        notes = self.tokenizer.build(corpora, work.folder)
        return Product(facts={"tokenizer": self.tokenizer.model_dump(mode="json")}, notes=notes)


def load_tokenizer(built: Stored) -> Tokenizer:
    """The last one is kept, since a worker encodes many shards with it."""
    if (tokenizer := _LOADED.get(built.artifact.digest)) is None:
        kind = TOKENIZERS.from_stored(built.facts["tokenizer"])
        with built.opened() as folder:
            _LOADED.clear()
            tokenizer = _LOADED[built.artifact.digest] = kind.load(folder)
    return tokenizer
