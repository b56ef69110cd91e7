"""Summarize the documents at a path, and what cleaning would drop, for `mixlab data`."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mixlab.data.reading.pieces import FileRange
from mixlab.data.reading.records import Document, DroppedDocument
from mixlab.data.sources.locations import find_files
from mixlab.data.sources.settings import Source
from mixlab.local.executor import InProcessRuntime, run_ad_hoc
from mixlab.steps.attempt import Send
from mixlab.steps.data.clean import Clean
from mixlab.steps.data.documents import ReadDocuments, iter_documents, shards_of
from mixlab.steps.step import Step
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore
from mixlab.storage.folder import FolderStorage
from mixlab.train.compute import Compute

SAMPLE = 3


def run_scratch_step(
    store: ArtifactStore, step: Step, inputs: dict[str, ArtifactHandle], send: Send
) -> ArtifactHandle:
    """Run a data step in this process, in a private store that has no other step of its kind."""
    return run_ad_hoc(step, "only", inputs, InProcessRuntime(store, Compute(), send, private=True))


class Inspection:
    """An iterable over a source's documents, both the kept and the dropped. Nothing is stored."""

    def __init__(self, source: Source, send: Send = lambda message: None) -> None:
        self.source, self.send = source, send
        self.formats: dict[str, int] = {}
        self.redacted: dict[str, int] = {}

    def __iter__(self) -> Iterator[Document | DroppedDocument]:
        source, locate = self.source, partial(find_files, folder=Path.cwd())
        # Read directly, so that a sample of a large source need not wait for the source's digest.
        if not source.clean:
            step = ReadDocuments.unpinned(source.path, source.reading, locate)
            reader = step.reader()
            self.formats = reader.formats
            yield from reader.read(map(FileRange, [*step.files, *step.contents.left_out]))
            return
        from mixlab.data.documents import read_dropped

        step = ReadDocuments.of(source.path, source.reading, locate)
        with tempfile.TemporaryDirectory(prefix="mixlab-data-") as scratch:
            store = ArtifactStore(FolderStorage(Path(scratch)))
            do = partial(run_scratch_step, store, send=self.send)
            read = do(step.model_copy(update={"hold_out": False}), {})
            cleaned = do(Clean.of(source.clean, source.language, locate), {"documents": read})
            self.formats, self.redacted = read.facts["formats"], cleaned.facts["redacted"]
            yield from iter_documents(shards_of(cleaned))
            yield from (DroppedDocument(file.name, file.skip) for file in step.contents.left_out)
            for shard in [*shards_of(read, "dropped"), *shards_of(cleaned, "dropped")]:
                with shard.open_file() as path:
                    yield from read_dropped(path)

    def summary(self) -> dict[str, Any]:
        """Return the summary that `mixlab data --json` prints."""
        documents = size = 0
        skipped: Counter[str] = Counter()
        sample: list[dict[str, Any]] = []
        examples: dict[str, list[dict[str, str]]] = {}
        for found in self:
            if isinstance(found, DroppedDocument):
                skipped[found.reason] += 1
                if skipped[found.reason] <= SAMPLE:
                    examples.setdefault(found.reason, []).append(
                        {"id": found.id, "detail": found.detail}
                    )
                continue
            documents, size = documents + 1, size + (own := len(found.text.encode()))
            if documents <= SAMPLE:
                sample.append({"id": found.id, "bytes": own, "text": found.text[:200]})
        return {
            "documents": documents,
            "bytes": size,
            "skipped": dict(skipped),
            "skipped_examples": examples,
            "redacted": self.redacted,
            "formats": dict(self.formats),
            "sample": sample,
        }
