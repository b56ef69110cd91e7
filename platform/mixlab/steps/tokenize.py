"""Turns a source's training documents into shards of tokens."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from mixlab.data.reading import Document
from mixlab.steps.step import Step, Work
from mixlab.steps.tokenizer import load_tokenizer
from mixlab.store.artifacts import Product

_BATCH_CHARACTERS = 1 << 20


class Tokenize(Step):
    kind: ClassVar[str] = "tokenize"

    def run(self, work: Work) -> Product:
        from mixlab.data.documents import stored_documents
        from mixlab.data.shards import write_shards

        tokenizer = load_tokenizer(work.inputs["tokenizer"])
        batches = _batched(stored_documents(work.inputs["documents"].folder, "train"))
        encoded = (ids for texts in batches for ids in tokenizer.encode_batch(texts))
        return Product(facts={"tokens": write_shards(encoded, tokenizer.eos, work.folder)})


def _batched(documents: Iterable[Document]) -> Iterator[list[str]]:
    texts, size = [], 0
    for document in documents:
        texts.append(document.text)
        size += len(document.text)
        if size >= _BATCH_CHARACTERS:
            yield texts
            texts, size = [], 0
    yield texts
