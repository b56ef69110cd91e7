"""Find the git checkout that a folder is in, and what the checkout ignores, without running git."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec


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
    """A cache of checkouts by folder. `check_path` may refuse an ignore file that is a link."""

    def __init__(self, admit: Callable[[Path], None]) -> None:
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
