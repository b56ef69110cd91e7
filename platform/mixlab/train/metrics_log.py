"""Read and write a run's curve, which is a Parquet file with one row of metrics for each step."""

from collections.abc import Sequence
from pathlib import Path

MetricsRow = dict[str, float]
"""A row holds `step`, `tokens`, `loss` and more. `loss/<i>` is the loss of the source that has the
number i in the run's quotas."""
INITIAL_LOSS = "initial_loss"
"""A run that starts from other weights logs their loss on its last batch in its first row."""


def write_curve(rows: Sequence[MetricsRow], folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    pq.write_table(table, folder / "curve.parquet")


def read_curve(folder: Path) -> list[MetricsRow]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(folder / "curve.parquet") as file:
        rows = file.read().to_pylist()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def with_source_names(rows: Sequence[MetricsRow], sources: Sequence[str]) -> list[MetricsRow]:
    """Return the rows with their sources' names in place of the sources' numbers."""
    names = {f"loss/{number}": f"loss/{name}" for number, name in enumerate(sources)}
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]
