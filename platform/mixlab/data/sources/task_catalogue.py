"""The catalogue of evaluation tasks that can be given by name, with their URLs and digests.

A task's file is downloaded when it is first opened, unless MIXLAB_TASKS names a folder that has it.
A digest is a SHA-256 or a git blob id of the uncompressed text, so a compressed copy is accepted
too.
"""

import csv
import hashlib
import io
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mixlab.data.reading.opening import DamagedFileError, decompress
from mixlab.environment import home
from mixlab.errors import InputError, MixlabError, ThrottledError, UnavailableError
from mixlab.files import atomic_write
from mixlab.retry import retry_briefly
from mixlab.variables import variables

PUBLISHER = "https://raw.githubusercontent.com/{repository}/{commit}/{path}"
MAX_BYTES = 200 * 10**6
_JUDGES = {
    **dict.fromkeys(("blimp", "blimp-12", "bigbench", "piqa", "copa"), "choice"),
    **dict.fromkeys(("arc-easy", "arc-challenge"), "choice"),
    **dict.fromkeys(("lambada", "qa-wikidata", "arithmetic"), "greedy"),
    "humaneval": "code",
    "mbpp": "code",
    "gsm8k": "number",
    "bbh": "text",
}


@cache
def _rows() -> list[dict[str, str]]:
    with Path(__file__).with_suffix(".tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def task_names() -> list[str]:
    """Return all task names. A group such as `blimp` also lists its tasks as `blimp/NAME`."""
    names = [row["task"] for row in _rows()]
    return list(dict.fromkeys([*(name.partition("/")[0] for name in names), *names]))


class CatalogueFile(NamedTuple):
    """The file of a catalogue task. Its content is checked against the digest in `pin`."""

    task: str
    url: str
    pin: str
    folder: Path | None
    """The folder that MIXLAB_TASKS names, which is searched instead of downloading."""
    kept: Path
    """Where the downloaded file is cached."""

    def __str__(self) -> str:
        return f"the task {self.task}"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2].removesuffix(".gz")

    @property
    def member(self) -> str:
        """The file's name within its group of tasks."""
        return self.task.rpartition("/")[2] + Path(self.name).suffix

    @property
    def judge(self) -> str:
        """How the task's answers are judged, which planning must know without a download."""
        return _JUDGES.get(self.task.partition("/")[0], "exact")

    @property
    def size(self) -> int:
        return len(self._text())

    def digest(self) -> str:
        return self.pin

    def open(self, _mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self._text()))

    def _verify(self, raw: bytes) -> bytes | None:
        try:
            text = decompress(io.BytesIO(raw)).read(MAX_BYTES)
        except DamagedFileError:
            return None
        digests = hashlib.sha256(text), hashlib.sha1(b"blob %d\0%b" % (len(text), text))
        return text if self.pin in (digest.hexdigest() for digest in digests) else None

    def _text(self) -> bytes:
        copies = [self.kept]
        if self.folder:  # BIG-bench names a task by its folder.
            names = f"{self.name}*", f"{Path(self.member).stem}/task.json*"
            copies = sorted(path for name in names for path in self.folder.rglob(name))
        copies = [path for path in copies if path.is_file() and path.stat().st_size < MAX_BYTES]
        if text := next(filter(None, (self._verify(path.read_bytes()) for path in copies)), None):
            return text
        if self.folder:
            found = f"{copies[0]} is not the published file" if copies else "it is not there"
            raise InputError(
                f"MIXLAB_TASKS is {self.folder}, and {self} needs {self.name}: {found}. Put "
                f"{self.url} in that folder, or give a file of your own by its path."
            )
        if (text := self._verify(retry_briefly(self._download))) is None:
            raise MixlabError(
                f"{self.url} no longer has the digest that mixlab pins. Set MIXLAB_TASKS to a "
                "folder with the original, or download this one and give it by its path."
            )
        atomic_write(self.kept, text.decode())
        return text

    def _download(self) -> bytes:
        import httpx

        try:
            return httpx.get(self.url, follow_redirects=True, timeout=20).raise_for_status().content
        except httpx.HTTPError as error:
            cause, kind = type(error).__name__, MixlabError
            if isinstance(error, httpx.HTTPStatusError):
                cause = f"status {(status := error.response.status_code)}"
                kind = ThrottledError if status in (408, 429, 500, 502, 503, 504) else kind
            elif isinstance(error, httpx.TransportError) and "CERTIFICATE" not in str(error):
                kind = UnavailableError
            raise kind(
                f"{self.url} cannot be downloaded ({cause}). Check the network, or set "
                "MIXLAB_TASKS to a folder that has the file."
            ) from None


def catalogue_files(name: str) -> list[CatalogueFile]:
    """Return the files of a task or a group of tasks, or none if the name is unknown."""
    given = variables().tasks
    folder = Path(given).expanduser().absolute() if given else None
    return [
        CatalogueFile(
            row["task"],
            PUBLISHER.format(**row),
            row["digest"],
            folder,
            home() / "cache" / "tasks" / row["digest"],
        )
        for row in _rows()
        if name in (row["task"], row["task"].partition("/")[0])
    ]
