"""Tasks with a training split, on which a model is fine-tuned before it is scored."""

import re
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import model_validator

from mixlab.data.sources.locations import FileFinder, SourceFile
from mixlab.errors import InputError
from mixlab.evals.formats.pairs import Pairs
from mixlab.evals.tasks.file import Encoding, Names, TaskFile
from mixlab.evals.tasks.kind import TaskInputs, TaskKind
from mixlab.settings import Text, error_at

NAMED_SPLITS = ("cogs", "cogs-vf", "passivization", "question-formation")


class Splits(TaskKind):
    """The model is fine-tuned on one split of input-output pairs, and scored on the others by exact
    match, as `NAME/test` and `NAME/gen`. In an evaluation with `finetune`, a bare path or name
    means this kind."""

    has_splits = True

    kind: Literal["splits"] = "splits"
    path: Text | None = None
    """A folder with a file for each split, or `cogs`, `cogs-vf`, `passivization` or
    `question-formation`."""
    train: Text = "train"
    """The split to fine-tune on: a word in the name of a file under `path`, or a file's address."""
    test: Text | None = "test"
    """The in-distribution split to score, named in the same way."""
    gen: Text | None = "gen"
    """The generalisation split, named in the same way. It is left out if no file is called
    `gen`."""
    format: Pairs = Pairs()
    """The settings of the format `pairs`."""
    encoding: Encoding = "utf-8"
    """The encoding of files that have no byte-order mark."""
    ignore: Names = ()
    """Fields to leave out, as for any task file."""

    @model_validator(mode="after")
    def _has_files(self) -> Self:
        if self.path is None and self.train == "train":
            raise error_at(("path",), "name a folder here, or files in `train` and `test`.")
        return self

    @property
    def title(self) -> str:
        return TaskFile(path=self.path).title if self.path else self.kind

    def inputs(self, locate: FileFinder) -> TaskInputs:
        listed, found = locate(f"task:{self.path}") if self.path else [], {}
        for role, split in (("train", self.train), ("test", self.test), ("gen", self.gen)):
            if split is None:
                continue
            is_address = re.search(r"[./]", split)
            files = locate(f"task:{split}") if is_address else _files_of_split(split, listed)
            if len(files) == 1:
                found[role] = files[0]._replace(name="")
            elif files or split != role or role == "train" or (role == "test" and self.path):
                raise InputError(
                    f"the split '{split}' must be one file, and there are {len(files)}. Name the "
                    f"file or another split in the task's `{role}`."
                )
        if len(found) == 1:
            raise InputError("no split is left to score. Name one in the task's `test` or `gen`.")
        return TaskInputs(splits=found)

    def pinned(self, digest: str) -> TaskFile:
        return TaskFile(path=digest, format=self.format, encoding=self.encoding, ignore=self.ignore)


def _files_of_split(split: str, files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files whose names contain the split's, preferring `train.tsv` to
    `train_100.tsv`."""
    words = {file: re.split(r"[\W_]+", file.name.lower()) for file in files}
    having = [file for file in files if split.lower() in words[file]]
    return [file for file in having if file.name.lower().split(".")[0] == split.lower()] or having
