"""Listing and lookups with 10,000 runs in lineage, against the same with 1,000.

Studies have ten runs each. It uses Postgres from infra/, and SQLite.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import ROOT, Row, in_turns, main

sys.path.append(str(ROOT))
from infra.local import Stack
from tests.crowd import crowd_lineage, lookups

REPEATS = 20


def _on(url: str, work: Callable[[], object]) -> None:
    os.environ["MIXLAB_DATABASE_URL"] = url
    for _ in range(REPEATS):
        work()


def _compare(backend: str, url_of: Callable[[str], str]) -> Iterator[Row]:
    asked: dict[int, dict[str, Callable[[], object]]] = {}
    for runs in (1000, 10_000):
        os.environ["MIXLAB_DATABASE_URL"] = url = url_of(f"runs{runs}")
        crowd_lineage(runs)
        asked[runs] = {name: partial(_on, url, work) for name, work in lookups(runs).items()}
    for name in asked[1000]:
        few, many = in_turns({str(runs): asked[runs][name] for runs in asked}, 9).values()
        detail = f"{few / REPEATS * 1000:.1f} against {many / REPEATS * 1000:.1f} ms"
        yield Row(f"{backend}-{name}", "1,000 runs", few / many, 0.5, detail)


def measure(backend: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MIXLAB_HOME"] = folder
        if backend == "sqlite":
            yield from _compare(backend, lambda name: f"sqlite:///{folder}/{name}.db")
            return
        stack = Stack(Path(folder))
        stack.start_postgres()

        def database(name: str) -> str:
            stack.create_database(name)
            return stack.database_url(name)

        try:
            yield from _compare(backend, database)
        finally:
            stack.down()


if __name__ == "__main__":
    main({(backend,): partial(measure, backend) for backend in ("postgres", "sqlite")})
