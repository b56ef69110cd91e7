"""The step that transforms and tokenizes a source's training documents, shard by shard."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from mixlab.data.shards import Shard, Shards, write_index
from mixlab.data.tokenizers.conventions import Conventions
from mixlab.data.transforms import AnyTransform
from mixlab.errors import InputError
from mixlab.steps.data.documents import shards_of
from mixlab.steps.data.tokenizer import load_tokenizer
from mixlab.steps.parts import sum_counts
from mixlab.steps.step import DataStep, StepContext
from mixlab.storage.artifacts import ArtifactHandle, StepOutput

_NEEDS = "a grammar for their language and code that parses, or the fields that it names"


def _encode(
    step: "Tokenize", built: ArtifactHandle, origin: str | None, shard: ArtifactHandle, folder: Path
) -> StepOutput:
    from mixlab.data.documents import read_documents
    from mixlab.data.encoder import ShardEncoder

    tokenizer = load_tokenizer(built).with_conventions(Conventions(controls=step.controls))
    same = origin is not None and origin == tokenizer.origin
    encoder = ShardEncoder(
        tokenizer, step.transforms, step.language, keeps_tokens=same, longest=step.longest
    )
    with shard.open_file() as path:
        written = encoder.write(read_documents(path), path.stem.removeprefix("train-"), folder)
    return StepOutput(facts={"shard": written, "applied": encoder.applied})


class Tokenize(DataStep):
    kind: ClassVar[str] = "tokenize"

    transforms: tuple[AnyTransform, ...] = ()
    language: str | None = None
    longest: int | None = None
    """The most tokens that an example may have if it must stay in one sequence."""
    omits_prefix_space: bool = False
    """True if the transforms cut texts and the tokenizer would put a space before each part. It
    only changes the key, since the first format's shards contain those spaces."""
    controls: dict[str, int] | None = None
    """The ids of the control tokens in use. It is set only if the tokenizer already has some."""

    def run(self, ctx: StepContext) -> StepOutput:
        documents, built = ctx.inputs["documents"], ctx.inputs["tokenizer"]
        encode = partial(_encode, self, built, documents.facts["tokenizer"])
        tasks = [partial(encode, shard) for shard in shards_of(documents)]
        ctx.parts.keep(parts := ctx.parts.do("encode", tasks, documents.facts["bytes"]))
        shards = [Shard(*part.facts["shard"]) for part in parts]
        write_index(shards, load_tokenizer(built).eos, ctx.folder)

        applied, given, notes = sum_counts(parts, "applied"), documents.facts["documents"], []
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
        return StepOutput(facts=sizes | {"applied": applied}, notes=notes)


def read_shard_index(tokens: ArtifactHandle) -> Shards:
    """Read the list of a `Tokenize` step's shards, without fetching their tokens."""
    with tokens.only(["index.json"]).open_folder() as folder:
        return Shards(folder)
