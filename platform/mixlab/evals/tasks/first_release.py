"""Detect the tasks that the first release read or scored wrongly, so that only those run again."""

from collections.abc import Mapping, Sequence

from mixlab.data.reading.records import Record, normalize_key, parse_cell
from mixlab.data.sources.locations import SourceFile
from mixlab.evals.answer_match import majority_baseline
from mixlab.evals.formats.format import PASSAGES
from mixlab.evals.items import Task, Tasks, safe_name, stem_of

_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_CODE = ("suffix", "import", "test_setup", "example_test", "challenge_test_list")


def was_misplaced(name: str, file: SourceFile) -> bool:
    """Return whether the first release skipped this file or gave its subtask another name.

    It read only a few formats, and made every file a subtask of its own.
    """
    former = "/".join(map(safe_name, stem_of(file.name).split("/")))
    return bool(file.name) and (file.ending not in _ENDINGS or former != (name or "task"))


def was_misjudged(tasks: Tasks) -> bool:
    """Return whether the first release could have scored these tasks wrongly.

    It misread some generated numbers, and reported a chance of 0 for every generated answer.
    """
    numeric = any(task.judge in ("number", "roughly") for task in tasks.values())
    return numeric or bool(majority_baseline(tasks.values()))


def was_misread(records: Sequence[Record], task: Task) -> bool:
    """Return whether the first release made different items from these records.

    It ignored most passages and extra tests, and read a list in a table's cell as text.
    """
    rows = [record.value for record in records if isinstance(record.value, Mapping)]
    names = {
        normalize_key(name) for row in rows for name, value in row.items() if parse_cell(value)
    }
    if "examples" in names:
        return task.judge != "choice" and task.separator != "\n\n"  # BIG-bench, but not BBH
    if any(item.context for item in task.items) and task.judge != "greedy":
        passages = names & {*PASSAGES}
        if task.judge in ("exact", "number") or passages not in ({"context"}, {"passage"}, set()):
            return True
    if task.judge == "code":
        both = ({"test_list", "test"}, {"test_imports", "test_setup_code"})
        if names & {*_CODE} or any(pair <= names for pair in both):
            return True
    has_lists = any(parse_cell(value) is not value for row in rows for value in row.values())
    return has_lists and task.judge in ("text", "code")
