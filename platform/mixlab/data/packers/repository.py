"""Pack the files of each repository together, in depth-first order."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from mixlab.data.packers.packer import Piece, PoolDocument, PoolPacker, cut_into_rows
from mixlab.errors import InputError


def _depth_first(entry: PoolDocument) -> tuple[str, list[str], str, int]:
    *folders, name = entry.path.replace("\\", "/").split("/")
    return entry.repository, folders, name, entry.number


class Repository(PoolPacker):
    """Packs a folder's files and then its subfolders, by name. Files of one repository attend to
    each other. A source with no repositories counts as one."""

    kind: Literal["repository"] = "repository"

    by_repository: ClassVar[bool] = True
    pool_size: ClassVar[int] = 200 * 10**6

    def arrange(
        self, entries: Sequence[PoolDocument], texts: Iterable[str], context: int
    ) -> Iterator[list[Piece]]:
        if entries and not any(entry.repository or entry.path for entry in entries):
            raise InputError(
                "its records have no repository or path to be packed by. Name the field in the "
                "source's `repository`, or give the source another `packing`."
            )
        ordered = sorted(entries, key=_depth_first)
        follows = (
            bool(i and (entry.repository or entry.path))
            and entry.repository == ordered[i - 1].repository
            for i, entry in enumerate(ordered)
        )
        return cut_into_rows(zip(ordered, follows, strict=True), context)
