"""List the files of a local folder or glob, without those that git ignores or that are unsafe."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from mixlab.errors import InputError

PathCheck = Callable[[Path], None]
Entries = dict[Path, str]
"""For each path, the reason why it is skipped, or an empty string if it is read."""

OUTSIDE_LINK = "outside_link"
_SPECIAL, _BROKEN = "special", "broken"
_SHARD = re.compile(
    r"\.(jsonl|ndjson|parquet|arrow|csv|tsv|warc|wet|tar|npy|bin|ds|json(?=\.))(\.\w{2,4})?$", re.I
)
_DESCRIPTION = re.compile(r"^(readme|licen[cs]e)\b|\.dvc$", re.I)
_FEW_FILES = 20


class UnsafeFileError(InputError):
    """The path exists, but reading it could block forever or expose another file."""


def refuse_special(path: Path) -> None:
    """Refuse a pipe, which blocks until it has a writer, or a device, which may never end."""
    if os.path.exists(path) and not (path.is_file() or path.is_dir()):  # noqa: PTH110 - never raises
        raise UnsafeFileError(
            f"{path} is not a regular file, but a pipe, device or socket. Save its content as a "
            "file, and name that."
        )


def is_hidden(path: str) -> bool:
    """Return whether a relative path has a part that starts with a dot or is `__pycache__`."""
    return any(part.startswith(".") or part == "__pycache__" for part in path.split("/"))


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Raise an OSError as an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror or error}.") from None


class Checkout(NamedTuple):
    root: Path
    rules: tuple[tuple[Path, GitIgnoreSpec], ...]
    """The ignore rules that apply in one folder, nearest first, each with its base folder."""

    def ignores(self, path: Path) -> bool:
        """Return whether git ignores an entry of the folder. The nearest matching rule decides."""
        for folder, rules in self.rules:
            name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
            if (ignored := rules.check_file(name).include) is not None:
                return ignored
        return False

    def annex_holds(self, real: Path) -> bool:
        return real.is_relative_to(os.path.realpath(self.root / ".git" / "annex" / "objects"))


class Checkouts:
    """A cache of checkouts by folder. `admit` may refuse an ignore file that is a link."""

    def __init__(self, admit: PathCheck) -> None:
        self._admit = admit
        self.find = cache(self._find)

    def _find(self, folder: Path) -> Checkout | None:
        """Return the checkout of a resolved folder, or None if it has none or is ignored."""
        if os.path.exists(folder / ".git"):  # noqa: PTH110 - returns False if access is denied
            return self._with(Checkout(folder, ()), folder, ".git/info/exclude", ".gitignore")
        outer = self.find(folder.parent) if folder != folder.parent else None
        if outer is None or outer.ignores(folder):
            return None
        return self._with(outer, folder, ".gitignore")

    def _with(self, checkout: Checkout, folder: Path, *names: str) -> Checkout:
        for file in filter(os.path.isfile, (folder / name for name in names)):
            if file.is_symlink():
                self._admit(file)
            lines = file.read_text("utf-8-sig", "replace").splitlines()
            rules = GitIgnoreSpec.from_lines(filter(_is_pattern, lines))
            checkout = checkout._replace(rules=((folder, rules), *checkout.rules))
        return checkout

    def leaves(self, link: Path, checkout: Checkout) -> bool:
        """Return whether a link leads outside the checkout, into .git, or to an ignored path."""
        target = Path(os.path.realpath(link))
        if checkout.annex_holds(target) or target == checkout.root:
            return False
        if not target.is_relative_to(checkout.root):
            return True
        there = self.find(target.parent)
        return (
            ".git" in target.relative_to(checkout.root).parts or not there or there.ignores(target)
        )


def _is_pattern(line: str) -> bool:
    """Return whether a line is a valid pattern. git skips invalid ones, such as `build\\`."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def list_folder(
    root: Path, pattern: Sequence[str], admit: PathCheck, *, as_source: bool
) -> Entries:
    """Return the files under `root` that match a glob's parts, or all files if there are no parts.

    Projects often git-ignore their own models, tasks and lists, so only a source obeys the ignore
    rules of a checkout that encloses it. A source skips a link that leaves its checkout, and any
    other kind of input refuses such a link.
    """
    checkouts, real = Checkouts(admit), root.resolve()
    outer = checkouts.find(real)
    exempt = outer.root if outer and (pattern or outer.root != real) else None

    def walk(exempt: Path | None) -> Entries:
        return dict(_Walk(checkouts, admit, exempt).folder(root, pattern, frozenset()))

    entries = walk(None if as_source else exempt)
    if as_source and exempt and len(_readable(entries)) <= _FEW_FILES:
        entries = _with_ignored_corpus(entries, lambda: walk(exempt))
    is_empty = not _readable(entries)
    for path, skip in entries.items():
        if skip == _BROKEN:
            raise InputError(
                f"{path} is a broken link. Mend it (`git annex get`, if it is git-annex's), or "
                "remove it."
            )
        if skip == _SPECIAL and is_empty:
            refuse_special(path)
        if skip == OUTSIDE_LINK and (is_empty or not as_source):
            admit(path)
            if is_empty or path.exists():
                raise UnsafeFileError(
                    f"{path} is a link that leaves its git checkout, and is not followed. If you "
                    "made it, add its folder to .gitignore, or name what it leads to."
                )
    wanted = ("", OUTSIDE_LINK) if as_source else ("",)
    return {path: skip for path, skip in entries.items() if skip in wanted}


def _readable(entries: Entries) -> list[Path]:
    return [path for path, skip in entries.items() if not skip]


def _with_ignored_corpus(entries: Entries, without_rules: Callable[[], Entries]) -> Entries:
    """Add git-ignored data back to the entries, since projects keep their corpora out of git."""
    if not (kept := _readable(entries)):
        return without_rules()
    try:
        everything = without_rules()
    except (InputError, OSError):  # Ignored files need not be readable.
        return entries
    ignored = [path for path in _readable(everything) if path not in entries]
    shards = [path for path in ignored if _SHARD.search(path.name)]
    if shards and all(_DESCRIPTION.search(path.name) for path in kept):
        return everything
    data = shards + [path for path in ignored if path.suffix == ".txt"]
    if _size(data) > 100 * max(1, _size(kept)):
        raise InputError(
            f"git ignores {len(data):,} data file(s), such as {data[0]}, which would leave only "
            f"{len(kept)} small file(s), such as {kept[0].name}. Name one kind with a glob, such "
            f"as **/*{data[0].suffix}, or add the whole folder to .gitignore."
        )
    return entries


def _size(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


class _Walk:
    """A walk that checks each folder before entering it.

    The ignore rules of the checkout at `exempt` are not applied.
    """

    def __init__(self, checkouts: Checkouts, admit: PathCheck, exempt: Path | None) -> None:
        self.checkouts, self.admit, self.exempt = checkouts, admit, exempt

    def folder(
        self, folder: Path, pattern: Sequence[str], above: frozenset[Path]
    ) -> Iterator[tuple[Path, str]]:
        real, rest = folder.resolve(), pattern[1:]
        if not pattern or pattern[0] == "**":
            if real in above:  # A link leads back up the tree.
                return
            inner = above | {real}
        else:
            inner = above
        if not pattern:
            names = [path.name for path in folder.iterdir() if not is_hidden(path.name)]
        elif pattern[0] == "**":
            yield from self.folder(folder, rest or ["*"], above)
            names, rest = glob.glob("*", root_dir=folder), pattern  # noqa: PTH207
        else:
            names = glob.glob(pattern[0], root_dir=folder)  # noqa: PTH207
        checkout = self.checkouts.find(real)
        for name in names:
            if not rest or (folder / name).is_dir():
                yield from self._entry(folder / name, real / name, checkout, rest, inner)

    def _entry(
        self,
        path: Path,
        place: Path,
        checkout: Checkout | None,
        pattern: Sequence[str],
        above: frozenset[Path],
    ) -> Iterator[tuple[Path, str]]:
        """Yield the files of one entry. `place` is the same entry under its folder's real path."""
        if checkout and checkout.ignores(place):
            if checkout.root != self.exempt:
                return
            checkout = None  # A clone has no ignored paths, so the user made any such link.
        if checkout and path.is_symlink() and self.checkouts.leaves(path, checkout):
            yield path, OUTSIDE_LINK
            return
        self.admit(path)
        if path.is_dir():
            yield from self.folder(path, pattern, above)
        elif path.is_file():
            yield path, ""
        elif path.exists():
            yield path, _SPECIAL
        elif not checkout or (  # Repositories often link to build outputs.
            _SHARD.search(path.name) and checkout.annex_holds(Path(os.path.realpath(path)))
        ):
            yield path, _BROKEN
