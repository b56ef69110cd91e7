"""What a path holds, and what cleaning would leave of it. Nothing is kept."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mixlab.cluster.needs import Needs
from mixlab.data.reading.pieces import Span
from mixlab.data.reading.records import Document, Dropped
from mixlab.data.sources.locations import find_files
from mixlab.data.sources.settings import Source
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.data.clean import Clean
from mixlab.steps.data.documents import Documents, shards_of
from mixlab.steps.step import Step
from mixlab.storage.artifacts import Artifacts, Stored
from mixlab.storage.folder import Folder
from mixlab.train.compute import Compute

SAMPLE = 3


def do_here(store: Artifacts, step: Step, inputs: dict[str, Stored], send: Send) -> Stored:
    """Does a data step with this machine's cores, in a store that has no other of its kind."""
    given = {role: stored.artifact for role, stored in inputs.items()}
    attempt = Attempt(step, "only", given, store, Compute(), Needs())
    return Stored(store, attempt.ensure(lambda it: it(send), lambda note: None))


class Inspection:
    """Iterating gives every document that stays and every one that goes."""

    def __init__(self, source: Source, send: Send = lambda message: None) -> None:
        self.source, self.send = source, send
        self.formats: dict[str, int] = {}
        self.redacted: dict[str, int] = {}

    def __iter__(self) -> Iterator[Document | Dropped]:
        source, locate = self.source, partial(find_files, folder=Path.cwd())
        if not source.clean:  # so that a sample of a large source need not wait for its digest
            step = Documents.unpinned(source.path, source.reading, locate)
            reader = step.reader()
            self.formats = reader.formats
            yield from reader.read(map(Span, [*step.files, *step.contents.left_out]))
            return
        from mixlab.data.documents import stored_documents, stored_dropped

        step = Documents.of(source.path, source.reading, locate).model_copy(
            update={"hold_out": False}
        )
        with tempfile.TemporaryDirectory(prefix="mixlab-data-") as scratch:
            do = partial(do_here, Artifacts(Folder(Path(scratch))), send=self.send)
            read = do(step, {})
            cleaned = do(Clean.of(source.clean, source.language, locate), {"documents": read})
            self.formats, self.redacted = read.facts["formats"], cleaned.facts["redacted"]
            for shard in shards_of(cleaned):
                with shard.file() as path:
                    yield from stored_documents(path)
            yield from (Dropped(file.name, file.skip) for file in step.contents.left_out)
            for shard in [*shards_of(read, "dropped"), *shards_of(cleaned, "dropped")]:
                with shard.file() as path:
                    yield from stored_dropped(path)

    def summary(self) -> dict[str, Any]:
        """What `mixlab data --json` prints."""
        documents = size = 0
        skipped: Counter[str] = Counter()
        sample: list[dict[str, Any]] = []
        examples: dict[str, list[dict[str, str]]] = {}
        for found in self:
            if isinstance(found, Dropped):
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
