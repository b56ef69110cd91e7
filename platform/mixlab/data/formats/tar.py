"""Read the members of a tar archive in place, and group WebDataset samples."""

import io
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import IO, Any, NamedTuple, cast

from mixlab.data.formats.json_text import parse_object
from mixlab.data.reading import records
from mixlab.data.sources.folders import is_hidden
from mixlab.data.sources.locations import SourceFile
from mixlab.files import file_digest


class TarMember(NamedTuple):
    """A file in a tar archive. It can be read only while the archive is open, and by one thread."""

    archive: tarfile.TarFile
    info: tarfile.TarInfo
    label: str
    """The path of the archive."""
    depth: int
    """The number of archives that enclose this member."""

    def __str__(self) -> str:
        return f"{self.label}/{self.key}"

    @property
    def key(self) -> str:
        return member_path(self.info)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def size(self) -> int:
        return self.info.size

    def open(self, _mode: str = "rb") -> io.BufferedReader:
        return cast(io.BufferedReader, self.archive.extractfile(self.info))

    def digest(self) -> str:
        return file_digest(self)


def member_path(info: tarfile.TarInfo) -> str:
    """Return a member's path without a leading `./` or `/`, escaping bytes that are not UTF-8."""
    name = info.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return posixpath.normpath(f"/{name}").lstrip("/")


def tar_members(stream: IO[bytes], label: str, depth: int) -> tuple[list[TarMember], str]:
    """Return the complete, visible files in archive order, and any damage that follows them.

    If two entries have the same name, the later one wins, as it does when unpacking.
    """
    members: dict[str, TarMember] = {}
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    try:
        archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
        for info in archive:
            if info.isfile() and archive.offset <= size and not is_hidden(member_path(info)):
                members[member_path(info)] = TarMember(archive, info, label, depth)
    except tarfile.TarError as error:
        return list(members.values()), str(error)
    # tarfile takes a cut or unreadable header for the end, but the real end is a run of zeros.
    stream.seek(archive.offset)
    rest = iter(partial(stream.read, 1 << 20), b"")
    ends = archive.offset < size and not any(block.strip(b"\0") for block in rest)
    return list(members.values()), "" if ends else "it does not end as a tar file does"


def group_samples(files: Sequence[SourceFile]) -> tuple[list[SourceFile], dict[str, Any]]:
    """Return the files to read, and each one's fields by its name.

    A WebDataset sample is the files that share a name up to its first dot. If most samples have a
    `.txt` and another file, the `.txt` is the document and a `.json` has its fields.
    """
    samples: dict[tuple[str, str], dict[str, SourceFile]] = defaultdict(dict)
    for file in files:
        key, _, ending = file.path.name.partition(".")
        samples[file.name.removesuffix(file.path.name), key][ending] = file
    texts = [(_member(sample, "txt", "text"), sample) for sample in samples.values()]
    if 2 * sum(bool(text and len(sample) > 1) for text, sample in texts) <= len(samples):
        return list(files), {}
    kept: list[SourceFile] = []
    fields = {}
    for text, sample in texts:
        kept += [text] if text else sample.values()
        if text and (metadata := _member(sample, "json")):
            with metadata.path.open("rb") as opened:
                if (value := parse_object(opened.read(records.MAX_DOCUMENT))) is not None:
                    fields[text.name] = value
    return kept, fields


def _member(sample: dict[str, SourceFile], *endings: str) -> SourceFile | None:
    named = (ending + compression for ending in endings for compression in ("", ".gz"))
    return next((sample[name] for name in named if name in sample), None)
