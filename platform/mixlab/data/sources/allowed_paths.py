"""The folders and remote prefixes that a submitted study may read, from MIXLAB_DATA_ROOTS."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mixlab.errors import InputError
from mixlab.variables import variables


@dataclass(frozen=True)
class AllowedPaths:
    folders: tuple[Path, ...] = ()
    prefixes: tuple[str, ...] = ()
    """The allowed remote addresses, each ending in a slash."""

    @classmethod
    def from_environment(cls) -> "AllowedPaths":
        parts = re.split(r",|:(?!//)", variables().data_roots)
        named = [part.strip() for part in parts if part.strip()]
        return cls(
            tuple(Path(part).expanduser().resolve() for part in named if "://" not in part),
            tuple(f"{part.rstrip('/')}/" for part in named if "://" in part),
        )

    @property
    def start(self) -> Path:
        """The folder that relative paths start from when the study has no folder of its own."""
        return self.folders[0] if self.folders else Path("/")

    def check(self, place: Path | str, name: str) -> None:
        """Refuse a path or address that is not allowed, without revealing whether it exists."""
        if isinstance(place, Path):
            real = Path(os.path.realpath(place))
            inside = any(real.is_relative_to(folder) for folder in self.folders)
        else:
            inside = ".." not in place.split("/") and f"{place}/".startswith(self.prefixes)
        if not inside:
            roots = ", ".join(map(str, (*self.folders, *self.prefixes))) or "none is set"
            raise InputError(
                f"'{name}' leads outside the server's MIXLAB_DATA_ROOTS ({roots}). "
                "Name data that is there, or a `builtin:` source."
            )
