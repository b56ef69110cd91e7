"""Builds a tokenizer. Its inputs are the documents that it learns from, if it learns."""

from typing import ClassVar

from mixlab.data.tokenizers import TOKENIZERS, AnyTokenizer
from mixlab.data.tokenizers.tokenizer import Corpus, Tokenizer, TokenizerKind
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Opened, Product


class BuildTokenizer(Step):
    kind: ClassVar[str] = "tokenizer"

    tokenizer: AnyTokenizer

    def run(self, work: Work) -> Product:
        from mixlab.data.documents import stored_documents

        corpora = [
            Corpus(
                (text for _, text in stored_documents(made.folder, "train")), made.facts["bytes"]
            )
            for made in work.inputs.values()
        ]
        notes = self.tokenizer.build(corpora, work.folder)
        return Product(facts={"tokenizer": self.tokenizer.model_dump(mode="json")}, notes=notes)


def load_tokenizer(artifact: Opened) -> Tokenizer:
    kind = TOKENIZERS.parse(artifact.facts["tokenizer"])
    assert isinstance(kind, TokenizerKind)
    return kind.load(artifact.folder)
