"""Write and read a bundle's file, a gzipped tar, within limits and without trusting its names."""

import gzip
import io
import json
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from mixlab.bundles.manifest import FORMAT, BundleManifest
from mixlab.data.sources.folders import refuse_special
from mixlab.errors import InputError

MANIFEST = "bundle.json"
MAX_BYTES = 100 * 10**6
MAX_FILES = 5000
MAX_NAME = 1000
_LIMIT = f"a bundle may have {MAX_BYTES // 10**6} MB in {MAX_FILES:,} files, once unpacked"


class Bundle(NamedTuple):
    manifest: BundleManifest
    files: Mapping[str, bytes]
    """The study file and the code, by name."""

    @property
    def code(self) -> dict[str, bytes]:
        """Every file but the study. The manifest has no say in this, so it cannot hide one."""
        return {name: data for name, data in self.files.items() if name != self.manifest.study}


def check_name(name: str) -> None:
    """Refuse a name that could lead out of the folder into which it is unpacked."""
    is_plain = name.isprintable() and "\\" not in name and len(name) <= MAX_NAME
    if not is_plain or {"", ".", ".."} & set(name.split("/")):
        raise InputError(f"it names the file {name[:200]!r}, which is not a path within a bundle.")


def write_bundle(bundle: Bundle, path: Path) -> None:
    """Write a new file. Equal bundles have equal bytes, and record no user or time."""
    files = {MANIFEST: bundle.manifest.model_dump_json(indent=1).encode(), **bundle.files}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            check_name(name)
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    if packed.tell() > MAX_BYTES or len(files) > MAX_FILES:
        raise InputError(f"The study's code and results are too large: {_LIMIT}.")
    compressed = gzip.compress(packed.getvalue(), mtime=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        try:
            file.write(compressed)
            file.flush()
        except OSError:
            path.unlink()
            raise


def _members(path: Path) -> dict[str, bytes]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is too large: {_LIMIT}.")
    with gzip.open(path) as file:
        packed = file.read(MAX_BYTES + 1)
    if len(packed) > MAX_BYTES:
        raise InputError(f"it is too large: {_LIMIT}.")
    files: dict[str, bytes] = {}
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        for count, entry in enumerate(archive):
            if count >= MAX_FILES:
                raise InputError(f"it is too large: {_LIMIT}.")
            if entry.isdir():  # `tar` adds these when somebody packs a bundle again.
                continue
            check_name(name := entry.name.removeprefix("./"))
            if not entry.isreg() or entry.issparse() or name in files:
                raise InputError(f"its {name} is a link, a special file, or there twice.")
            files[name] = packed[entry.offset_data : entry.offset_data + entry.size]
    return files


def _parse(files: dict[str, bytes]) -> Bundle:
    described = json.loads(files.pop(MANIFEST))
    if described["format"] > FORMAT:
        raise InputError(
            f"it has the format {described['format']}, and this mixlab reads the format {FORMAT}. "
            "Upgrade mixlab."
        )
    try:
        manifest = BundleManifest.model_validate(described)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"its {MANIFEST} has no valid {place!r}. Ask for it again.") from None
    if manifest.study not in files or not manifest.runs:
        raise InputError("it lacks its study or its results. Ask for it again.")
    if manifest.study.endswith(".py"):
        raise InputError("its study is named like a module, and so would not be listed as code.")
    for each in manifest.inputs:
        if each.kind == "file":
            check_name(each.name)
    return Bundle(manifest, files)


def read_bundle(path: Path) -> Bundle:
    """Read and check a bundle in memory. Nothing is written, and no code runs."""
    refuse_special(path)
    try:
        return _parse(_members(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}. Name a file of `mixlab bundle`.") from None
    except (
        *(gzip.BadGzipFile, zlib.error, EOFError, tarfile.TarError),
        *(ValueError, KeyError, TypeError, RecursionError),
    ):
        raise InputError(
            f"{path} is damaged, or is not a file that `mixlab bundle` wrote. Copy it again."
        ) from None


def unpack(bundle: Bundle, folder: Path) -> None:
    """Replace the folder by one that holds the bundle's study and code, and nothing else."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        for name, data in bundle.files.items():
            try:
                (path := Path(scratch, "new", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            except (FileExistsError, NotADirectoryError, IsADirectoryError):
                raise InputError(f"The bundle has {name} as a file and as a folder.") from None
        shutil.rmtree(folder, ignore_errors=True)
        Path(scratch, "new").rename(folder)
