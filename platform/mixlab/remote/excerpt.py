"""Takes one study's rows out of the lineage database as JSON, and builds a database from them.

The rows are those that reading the study needs: all its revisions, since a report lists the others,
with their runs and every step that led to them.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from sqlalchemy import URL, DateTime, insert, select, text
from sqlalchemy.orm import InstrumentedAttribute, Session

from mixlab.errors import MixlabError
from mixlab.lineage.db.database import engine, in_batches, transaction
from mixlab.lineage.db.tables import (
    HEAD,
    ArtifactRow,
    AttemptRow,
    Base,
    RunRow,
    RunStepRow,
    ScoreRow,
    SourceRow,
    StepInputRow,
    StepRow,
    StudyRow,
    StudyStepRow,
)
from mixlab.lineage.results import study_by_id

Rows = list[dict[str, Any]]
Excerpt = dict[str, Any]
"""The `schema` that the rows follow, and the rows themselves in `tables`, by each table's name."""


def read_excerpt(study_id: str) -> Excerpt:
    tables: dict[str, Rows] = {}

    def take(column: InstrumentedAttribute[Any], values: Iterable[object]) -> Rows:
        """Add the rows in which the column has one of the values, and return them."""
        table = column.class_.__table__
        queries = (select(table).where(column.in_(batch)) for batch in in_batches(values))
        rows = [dict(row) for query in queries for row in session.execute(query).mappings()]
        tables.setdefault(table.name, []).extend(rows)
        return rows

    with transaction(write=False) as session:
        ids = {row["id"] for row in take(StudyRow.name, [study_by_id(session, study_id).name])}
        numbers = [row["number"] for row in take(RunRow.study_id, ids)]
        links = take(RunStepRow.run_number, numbers) + take(StudyStepRow.study_id, ids)
        keys, fresh = set[str](), {row["step_key"] for row in links}
        while fresh:
            keys |= fresh
            fresh = {row["input_key"] for row in take(StepInputRow.step_key, fresh)} - keys
        take(StepRow.key, keys)
        take(SourceRow.step_key, keys)
        attempts = take(AttemptRow.step_key, keys)
        take(ArtifactRow.attempt_id, [row["id"] for row in attempts])
        take(ScoreRow.artifact_id, [row["id"] for row in attempts])
    for row in (row for row in attempts if row["study_id"] not in ids):
        row["study_id"] = None  # Another study made this step first.
    return {"schema": HEAD, "tables": tables}


def write_excerpt(excerpt: Excerpt, url: URL) -> None:
    """Create a SQLite database that holds these rows."""
    if excerpt["schema"] != HEAD:
        older = "the server" if excerpt["schema"] < HEAD else "this machine"
        raise MixlabError(
            f"The server and this machine have different versions of mixlab. Upgrade {older}."
        )
    with Session(engine(url)) as session:
        session.execute(text("BEGIN"))
        # Running the migrations would take longer than all the rest.
        Base.metadata.create_all(session.connection())
        session.execute(text("CREATE TABLE alembic_version (version_num TEXT)"))
        session.execute(text("INSERT INTO alembic_version VALUES (:head)"), {"head": HEAD})
        for table in Base.metadata.sorted_tables:
            times = [column.name for column in table.columns if isinstance(column.type, DateTime)]
            if rows := [
                row | {name: row[name] and datetime.fromisoformat(row[name]) for name in times}
                for row in excerpt["tables"].get(table.name, ())
            ]:
                session.execute(insert(table), rows)
        session.commit()
