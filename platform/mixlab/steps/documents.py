"""Reads a source, and sets its held-out documents apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import Field, SkipValidation

from mixlab.cluster.needs import Capacity, Needs
from mixlab.data.reading import Reader, ending
from mixlab.data.sources import Reading, SourceFile, file_digests
from mixlab.errors import InputError
from mixlab.files import json_digest
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Product
from mixlab.train.compute import Compute


def content_digest(files: Sequence[SourceFile]) -> str:
    """Of the files' bytes and their names within the source. Where the source lies is left out."""
    try:
        found = file_digests(files)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return json_digest([(f.name, ending(f), d) for f, d in zip(files, found, strict=True)])


class Documents(Step):
    kind: ClassVar[str] = "documents"

    content: str
    reading: Reading = Reading()
    files: SkipValidation[Sequence[SourceFile]] = Field(default=(), exclude=True, repr=False)

    def needs(self, compute: Compute, capacity: Capacity) -> Needs:
        return Needs(local_files=any(isinstance(file.path, Path) for file in self.files))

    def run(self, work: Work) -> Product:
        from mixlab.data.documents import split_documents

        readers: list[Reader] = []

        def read() -> Reader:
            readers.append(Reader(self.files, self.reading))
            return readers[-1]

        sizes = split_documents(read, work.folder)
        if content_digest(self.files) != self.content:
            raise InputError("its files changed after the study was planned. Run the study again.")
        skipped = dict(readers[-1].skipped)
        binary = skipped.get("binary")
        notes = [f"{binary} binary file(s) were left out."] if binary else []
        return Product(facts={**sizes, "skipped": skipped}, notes=notes)
