"""Decide which of a source's files are read as documents, and why the others are skipped.

A source consists either of data files, which hold many documents each, or of files that are
documents. Beside data files, scripts, notes, other splits and a tool's leftovers are skipped. Data
that would be skipped for any other reason is refused.
"""

import itertools
import re
import tarfile
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from mixlab.data.formats.detect import SourceKind, describes_data, source_kind
from mixlab.data.formats.tar import member_path
from mixlab.data.reading import manifests
from mixlab.data.reading.opening import DamagedFileError, decompress
from mixlab.data.reading.roles import Role, file_roles, is_media
from mixlab.data.reading.settings import Reading
from mixlab.data.reading.splits import other_splits, split_of
from mixlab.data.sources.folders import OUTSIDE_LINK, is_hidden, translate_os_errors
from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError

_SHARDS: tuple[Role, ...] = ("records", "conversations", "tokens", "warc", "tar", "unsupported")
_SCRIPTS: tuple[Role, ...] = ("script", "notebook")
_CATALOGUES = (".xlsx", ".xls", ".ods", ".sqlite")
"""A small file in one of these formats describes a corpus, and is not part of it."""
_FEW, _SOME = 3, 20
_NOTED = {
    "other_split": "file(s) of other splits",
    OUTSIDE_LINK: "link(s) that leave a git checkout",
}


class SourceContents(NamedTuple):
    """The files of a source, divided into those that enter its key and those that do not."""

    files: Sequence[SourceFile] = ()
    """The files in the source's key. One that gives no documents may have a `skip` reason."""
    kind: SourceKind = "data"
    left_out: Sequence[SourceFile] = ()
    """The skipped files outside the key. A change to them makes nothing run again."""
    roles: frozenset[Role] = frozenset()
    """The roles of the files that are read."""

    @property
    def note(self) -> str | None:
        """A note for the plan about data under the path that is not read."""
        notes = [
            f"{len(names):,} {what}, such as {names[0]}, are not read."
            for reason, what in _NOTED.items()
            if (names := [file.name for file in self.left_out if file.skip == reason])
        ]
        return " ".join(notes) or None


def find_contents(files: Sequence[SourceFile], settings: Reading, root: str = "") -> SourceContents:
    """Select the files to read. `root` is a common prefix of their names, which is ignored."""
    skipped, files = [f for f in files if f.skip], [f for f in files if not f.skip]
    if not files:
        return SourceContents()
    if settings.format == "numpy":
        files = [file._replace(idx=None) if file.ending == ".ds" else file for file in files]
    with translate_os_errors():
        found = _Selection(files, settings, root).contents()
    return found._replace(left_out=[*found.left_out, *skipped])


def _bytes(files: Sequence[SourceFile]) -> int:
    return sum(file.size for file in files)


class _Selection:
    """The state of one selection: each file's role, and the reasons for skipping files so far."""

    def __init__(self, files: Sequence[SourceFile], settings: Reading, root: str) -> None:
        self.settings = settings
        self.files = {file.name.removeprefix(root).lstrip("/"): file for file in files}
        name, first = next(iter(self.files.items()))
        self.label = str(first.path).removesuffix(name).rstrip("/") or "."
        self.skips = dict.fromkeys(manifests.leftovers(self.files), "leftover")
        rest = {name: file for name, file in self.files.items() if name not in self.skips}
        self.roles = dict(zip(rest, file_roles(list(rest.values()), settings), strict=True))

    def names(self, *roles: Role) -> list[str]:
        """Return the names of the files in these roles that have not been skipped."""
        return [n for n, role in self.roles.items() if role in roles and n not in self.skips]

    def having(self, *roles: Role) -> list[SourceFile]:
        return [self.files[name] for name in self.names(*roles)]

    def skip(self, names: Sequence[str] | set[str], reason: str) -> None:
        self.skips = dict.fromkeys(names, reason) | self.skips

    def contents(self) -> SourceContents:
        kind = source_kind([self.files[name] for name in self.roles])
        if "" not in self.files:
            kind = self._select(kind)
        self._refuse_pointers()
        if "" not in self.files:
            self._refuse_skipped_data(kind)
        files = [file._replace(skip=self.skips.get(name, "")) for name, file in self.files.items()]
        # Files that the first release skipped too stay in the key, so its work stays cached.
        keyed = {
            file.name: file
            for file in files
            if file.skip in ("", "binary") or not file.size or file.path.name == "_common_metadata"
        }
        if source_kind(list(keyed.values())) == "data":
            keyed |= {file.name: file for file in files if describes_data(file)}
        return SourceContents(
            [file for file in files if file.name in keyed],
            kind,
            [file for file in files if file.name not in keyed],
            frozenset(role for name, role in self.roles.items() if name not in self.skips),
        )

    def _select(self, by_names: SourceKind) -> SourceKind:
        notes = self.having("note")
        if len(notes) > _SOME and _bytes(notes) > _bytes(self.having(*_SHARDS)):
            # The source is a corpus of logs, say.
            self.roles |= dict.fromkeys(self.names("note"), "text")
        if by_names != "code" or self._are_stray(_SCRIPTS, (*_SHARDS, "text")):
            self._skip_spare_archives()
        texts = {split_of(name) for name in self.names("text")}
        is_split = "train" in texts and len(texts) > 1 and None not in texts
        if is_split or self.settings.format not in ("auto", "text"):
            shards: tuple[Role, ...] = (*_SHARDS, "text")
        else:
            shards = _SHARDS if self.settings.format == "auto" else ()
        is_data = bool(self.names(*shards)) and (
            self._are_stray(_SCRIPTS, shards) and self._are_stray(("text",), shards)
        )
        if self.settings.format == "text" and not is_data:
            return by_names
        if is_data or by_names == "data" or manifests.has_manifest(self.files):
            self._select_data(shards)
            return "data"
        is_prose = len(self.names(*_SCRIPTS)) <= min(_FEW, len(self.names("text")) // 4)
        return "prose" if is_prose and not self._is_checkout() else by_names

    def _is_checkout(self) -> bool:
        return any(file.repository for file in self.files.values())

    def _are_stray(self, roles: tuple[Role, ...], shards: tuple[Role, ...]) -> bool:
        """Return whether the files in `roles` only accompany the shards, being fewer or small.

        A git checkout with more scripts than shards is a repository that happens to hold data.
        """
        others, data = self.having(*roles), self.having(*shards)
        if not others or len(others) > max(len(data), _SOME):
            return not others
        fewer, weight = len(others) <= len(data), _bytes(data) / max(1, _bytes(others))
        if roles == _SCRIPTS and self._is_checkout():
            return fewer and weight >= (10 if len(others) <= _SOME else 100)
        if roles == _SCRIPTS and fewer and len(others) > _FEW:
            return weight >= (1 if len(others) <= _SOME else 100)
        return fewer or weight >= (1 if len(others) <= _FEW else 100)

    def _skip_spare_archives(self) -> None:
        """Skip archives that only repeat the files beside them, or that hold only media."""
        archives = self.names("tar", "unsupported")
        others = self.having("records", "conversations", "tokens", "warc", "text", *_SCRIPTS)
        if not 0 < len(archives) <= len(others):
            return
        present = {(file.path.name, file.size) for file in self.files.values()}
        for name in archives:
            members = _first_members(self.files[name])
            if members and all(member in present or is_media(member[0]) for member in members):
                self.skip([name], "binary")

    def _select_data(self, shards: tuple[Role, ...]) -> None:
        self.skip([name for name in self.roles if describes_data(self.files[name])], "description")
        self.skip(self.names(*_SCRIPTS), "script")
        self.skip(self.names("note"), "description")
        readable = (*_SHARDS, "text", "numbers", "pointer")
        for folder, listed, reason in manifests.manifests(self.files, self.label):
            inside = {name for name in self.names(*readable) if name.startswith(folder)}
            self.skip(inside - listed, reason)
        endings = {file.ending for file in self.having(*_SHARDS)}
        # Files of numbers describe the shards, unless they share a format or outweigh them.
        figures = [n for n in self.names("numbers") if self.files[n].ending not in endings]
        if _bytes([self.files[name] for name in figures]) < _bytes(self.having(*_SHARDS)):
            self.skip(figures, "description")
        if ".parquet" in endings or any(name.endswith("_SUCCESS") for name in self.files):
            self.skip([n for n in self.names(*readable) if _is_private(n)], "leftover")
        self._select_tokens()
        self.skip(other_splits(self.names(*shards, "pointer"), self.label), "other_split")

    def _select_tokens(self) -> None:
        """Skip Dolma's tables and any text beside token shards, and refuse a mix with records."""
        tables = {f"{name[:-4]}.csv.gz" for name in self.roles if name.endswith(".npy")}
        self.skip(tables & self.roles.keys(), "description")
        if not self.names("tokens"):
            return
        self.skip(self.names("text"), "description")
        if others := self.having("records", "conversations", "warc", "tar"):
            tokens = self.having("tokens")[0]
            raise InputError(
                f"{self.label} holds both tokens ({tokens.name}) and text ({others[0].name}), "
                f"which may be the same documents. Name one kind with a glob, such as "
                f"**/*{tokens.ending}."
            )

    def _refuse_pointers(self) -> None:
        is_code = len(self.names(*_SCRIPTS)) > _SOME
        for name in self.names("pointer"):
            if not (is_media(name) or (self.settings.skip_broken and is_code)):
                raise InputError(
                    f"{self.files[name].path} is a Git LFS or git-annex pointer, and its content "
                    "was never downloaded. Run `git lfs pull` (or `git annex get`) there."
                    + " Set `skip_broken` to skip pointers among code."
                    * is_code
                )
        self.skip(self.names("pointer"), "pointer")

    def _refuse_skipped_data(self, kind: SourceKind) -> None:
        read = self.names(*_SHARDS, "text", "numbers")
        stems = {_stem(name) for name in read if self.roles[name] != "unsupported"}
        unsupported, binary = (
            [self.files[name] for name in self.names(role) if _stem(name) not in stems]
            for role in ("unsupported", "binary")
        )
        scripts, size = self.having(*_SCRIPTS), _bytes([self.files[name] for name in read])
        unsupported = [f for f in unsupported if f.ending not in _CATALOGUES or 10 * f.size > size]
        mostly_binary = (
            len(binary) > len(read)
            and _bytes(binary) > size
            and len(scripts) <= (0 if self._is_checkout() else _FEW)
            and (len(binary), _bytes(binary)) > (len(scripts), _bytes(scripts))
        )
        if skipped := unsupported * (kind != "code") or binary * mostly_binary:
            raise InputError(
                f"{skipped[0].path} is a binary file in no format that mixlab reads, so "
                f"{len(skipped):,} file(s) of data would be skipped. Unpack them, or convert them "
                "to JSON Lines or Parquet. If they hold tokens, set `tokenizer` and `dtype`. To "
                "read only the other files, name those with a glob."
            )
        if not (read or scripts or self.names("note")) and "leftover" in self.skips.values():
            raise InputError(
                f"{self.label} holds no data files, only what a tool left behind. Let the job "
                "that writes it finish, or name another folder."
            )


def _stem(name: str) -> str:
    """Return the part of a name that a file shares with its converted copy."""
    return re.sub(r"(\.[a-z][a-z\d]{0,6}){1,2}$", "", name.rpartition("/")[2].lower())


def _is_private(name: str) -> bool:
    """Return whether Spark would skip a path: a part starts with `_`, and is not a partition."""
    return any(part.startswith("_") and "=" not in part for part in name.split("/"))


def _first_members(file: SourceFile) -> list[tuple[str, int]]:
    """Return the names and sizes of the first files in a tar or zip file, if it is readable."""
    with file.path.open("rb") as raw, ExitStack() as stack:
        try:
            if file.ending == ".zip":
                entries = zipfile.ZipFile(raw).infolist()
                members = ((each.filename, each.file_size) for each in entries if not each.is_dir())
            else:
                tar = stack.enter_context(tarfile.open(fileobj=decompress(raw), mode="r|"))
                members = ((member_path(each), each.size) for each in tar if each.isfile())
            shown = ((p.rpartition("/")[2], size) for p, size in members if not is_hidden(p))
            return list(itertools.islice(shown, _SOME))
        except (DamagedFileError, tarfile.TarError, zipfile.BadZipFile):
            return []
