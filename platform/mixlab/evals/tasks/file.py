"""Tasks that are read from files, whose format is recognised by the first record."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from mixlab.data.formats.delimited import Header, find_header, first_row
from mixlab.data.formats.detect import TAR_ENDINGS
from mixlab.data.reading.records import Record, normalize_key, text_names
from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError, hint
from mixlab.evals.formats import FORMATS, AnyFormat
from mixlab.evals.formats.format import QUESTIONS, QuestionFormat, TaskFormat
from mixlab.evals.formats.pairs import Pairs
from mixlab.evals.items import Task, Tasks, safe_name, split_by_case, stem_of
from mixlab.evals.tasks.first_release import was_misplaced, was_misread
from mixlab.evals.tasks.folder import Subtask, subtasks_of
from mixlab.evals.tasks.kind import Materials, TaskKind
from mixlab.evals.tasks.records import task_records
from mixlab.settings import Text, as_list

Names = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Encoding = Literal["utf-8", "cp1252", "latin-1", "mac-roman"]


class TaskFile(TaskKind):
    """The items are read from files. A bare path or a task's name means this kind."""

    kind: Literal["file"] = "file"
    path: Text
    """A file; a folder or glob, in which each task file is a subtask; or a task's name."""
    format: AnyFormat | None = None
    """The format of the files. The default is the first format that recognises the first record."""
    encoding: Encoding = "utf-8"
    """The encoding of files that have no byte-order mark."""
    ignore: Names = ()
    """Fields to leave out. Any other field with running text or code must be used by the format, or
    be metadata."""

    @property
    def address(self) -> str:
        return f"task:{self.path.removeprefix('task:')}"

    @property
    def title(self) -> str:
        parts = PurePosixPath(stem_of(self.address.removeprefix("task:"))).parts
        return safe_name(next((p for p in reversed(parts) if not re.search(r"[*?]", p)), "task"))

    def pinned(self, digest: str) -> "TaskFile":
        return self.model_copy(update={"path": digest})

    def load(self, materials: Materials) -> Tasks:
        return self._read(materials.files)[0]

    def load_and_compare(self, files: Sequence[SourceFile]) -> tuple[Tasks, bool]:
        return super().load_and_compare(files) if self.is_custom else self._read(files)

    def _read(self, files: Sequence[SourceFile]) -> tuple[Tasks, bool]:
        lone = not files[0].name and files[0].ending not in TAR_ENDINGS
        subtasks = {"": Subtask([*files])} if lone else subtasks_of(files)
        tasks, differs, fields = {}, False, set[str]()
        for name, (shards, note) in subtasks.items():
            records = self._records(shards)
            records = [r._replace(value=self._without_ignored(r.value, fields)) for r in records]
            task = self._task(shards[0], records)
            tasks[name] = task.model_copy(update={"notes": (*task.notes, note)}) if note else task
            differs = differs or was_misplaced(name, shards[0]) or was_misread(records, task)
        if absent := [name for name in self.ignore if normalize_key(name) not in fields]:
            raise InputError(f"it has no field '{absent[0]}' to ignore. {hint(absent[0], fields)}")
        return split_by_case(tasks[""]) if [*tasks] == [""] else tasks, differs

    def _records(self, shards: Sequence[SourceFile]) -> list[Record]:
        records: list[Record] = []
        for file in shards:
            own = task_records(file, self.encoding, self._header)
            if len(shards) > 1:
                own = [
                    Record(number, f"{file.name} {record.place}".strip(), record.value)
                    for number, record in enumerate(own, len(records) + 1)
                ]
            records += own
        if not records:
            raise InputError(f"{shards[0].path} has no items. Add some, or name another file.")
        return records

    def _without_ignored(self, record: Any, seen: set[str]) -> Any:
        if not (self.ignore and isinstance(record, Mapping)):
            return record
        seen.update(map(normalize_key, record))
        ignored = {*map(normalize_key, self.ignore)}
        kept = {key: value for key, value in record.items() if normalize_key(key) not in ignored}
        if isinstance(examples := kept.get("examples"), list):
            kept["examples"] = [self._without_ignored(example, seen) for example in examples]
        return kept

    def _task(self, file: SourceFile, records: Sequence[Record]) -> Task:
        try:
            return (self.format or _format_of(records[0])).task(records)
        except InputError as error:
            joint = "," if str(error).startswith("item ") else ":"
            raise InputError(f"{file.path}{joint} {error}") from None

    def _header(self, preview: str, label: str) -> Header:
        own = self.format.questions if isinstance(self.format, QuestionFormat) else ()
        names, advice = (*own, *QUESTIONS, "sentence_good", "text"), "a column such as `question`"
        if isinstance(pairs := self.format, Pairs):
            names = tuple(pairs.inputs)
            advice = f"the columns `{pairs.inputs[0]}` and `{pairs.outputs[0]}`"
        headers = [header for name in names if (header := find_header(preview, name, None))]
        if isinstance(pairs, Pairs):
            headers = [h for h in headers if any(text_names(h.names, n) for n in pairs.outputs)]
            cells = preview.lstrip("\r\n").splitlines()[0].count("\t") + 1
            if cells in (2, 3) and not (headers or pairs.input or pairs.output):
                return Header(0, ["input", "output", "case"][:cells], "\t", "")
        if not headers:
            raise InputError(
                f"{label} is not JSON, nor a table with {advice}. Its first row is "
                f"{first_row(preview)[:8]!a:.200}. Add a header, or set its `format`."
            )
        return min(headers, key=lambda each: (len(each.names) == 1, each.line))


def _format_of(first: Record) -> TaskFormat:
    """Return the first format that recognises a record. Plug-ins are tried first."""
    fields = first.value if isinstance(first.value, Mapping) else {}
    outside = [cls for kind, cls in FORMATS.members.items() if kind not in FORMATS.builtin]
    for cls in (*outside, *FORMATS.builtin.values()):
        if (known := cls.model_validate({})).claims(fields):
            return known
    raise InputError(
        f"item 1: no task format has the fields ({', '.join(map(ascii, fields))[:200]}). Use "
        "`question` and `answer`, with `choices` if it has them, or name yours in the task's "
        "`format`: {kind: questions, question: FIELD, answer: FIELD}."
    )
