"""Turns a source's training documents, after their transforms, into shards of tokens."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from mixlab.data.shards import Shard, write_index
from mixlab.data.tokenizers.conventions import Conventions
from mixlab.data.transforms import AnyTransform
from mixlab.errors import InputError
from mixlab.steps.data.documents import shards_of
from mixlab.steps.data.tokenizer import load_tokenizer
from mixlab.steps.parts import tally
from mixlab.steps.step import Step, Work
from mixlab.storage.artifacts import Product, Stored

_NEEDS = "a grammar for their language and code that parses, or the fields that it names"


def _encode(
    step: "Tokenize", built: Stored, origin: str | None, shard: Stored, folder: Path
) -> Product:
    from mixlab.data.documents import stored_documents
    from mixlab.data.encoder import Encoder

    tokenizer = load_tokenizer(built).with_conventions(Conventions(controls=step.controls))
    same = origin is not None and origin == tokenizer.origin
    encoder = Encoder(
        tokenizer, step.transforms, step.language, keeps_tokens=same, longest=step.longest
    )
    with shard.file() as path:
        written = encoder.write(stored_documents(path), path.stem.removeprefix("train-"), folder)
    return Product(facts={"shard": written, "applied": encoder.applied})


class Tokenize(Step):
    kind: ClassVar[str] = "tokenize"

    transforms: tuple[AnyTransform, ...] = ()
    language: str | None = None
    longest: int | None = None
    """The most tokens of an example that must stay whole."""
    omits_prefix_space: bool = False
    """Its transforms cut texts, and its tokenizer would put a space before each part. Only the
    key reads this, since the first format's shards have those spaces."""
    controls: dict[str, int] | None = None
    """The ids of the control tokens that it uses, if the tokenizer has some of them already."""

    def run(self, work: Work) -> Product:
        documents, built = work.inputs["documents"], work.inputs["tokenizer"]
        encode = partial(_encode, self, built, documents.facts["tokenizer"])
        tasks = [partial(encode, shard) for shard in shards_of(documents)]
        work.parts.keep(parts := work.parts.do("encode", tasks, documents.facts["bytes"]))
        shards = [Shard(*part.facts["shard"]) for part in parts]
        write_index(shards, load_tokenizer(built).eos, work.folder)

        applied, given, notes = tally(parts, "applied"), documents.facts["documents"], []
        for kind, count in applied.items():
            if not count:
                raise InputError(
                    f"the transform '{kind}' applies to none of them, as they lack {_NEEDS}. "
                    "Set the source's `language`, or remove the transform."
                )
            if count < given:
                notes.append(
                    f"'{kind}' applied to {count:,} of {given:,} documents. The rest lack {_NEEDS}."
                )
        sizes = {
            name: sum(getattr(shard, name) for shard in shards) for name in ("documents", "tokens")
        }
        return Product(facts=sizes | {"applied": applied}, notes=notes)
