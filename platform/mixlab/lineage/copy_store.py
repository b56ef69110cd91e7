"""Copies the files of one artifact store into another, checking each against its manifest.

A manifest is written last, once all its files have been read back with the right digests. So an
interrupted copy leaves nothing that looks complete, and the next copy skips what has arrived.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mixlab.errors import MixlabError
from mixlab.storage import Storage
from mixlab.storage.artifacts import MANIFEST, ArtifactStore
from mixlab.storage.storage import DamagedError, Digests, FileInfo
from mixlab.train.checkpoints import FORMAT

THREADS = 4


class OutputFiles(NamedTuple):
    """The files of an artifact, of a part of one, or of a checkpoint."""

    folder: str
    files: Digests
    derived: Digests
    manifest: tuple[str, dict[str, Any]] | None
    """The manifest's name and fields, or None if another attempt's manifest has replaced it."""


@dataclass
class CopyReport:
    files: int = 0
    bytes: int = 0
    damaged: list[str] = field(default_factory=list)
    """The addresses of outputs that do not match their digests in the source."""


def _outputs(
    source: Storage, listing: Mapping[str, FileInfo], report: CopyReport
) -> list[OutputFiles]:
    """Return every output that has a manifest in the source, and report the damaged ones."""
    found = []
    for name in sorted(name for name in listing if name.endswith(f"/{MANIFEST}")):
        folder = name.removesuffix(f"/{MANIFEST}")
        parent, _, last = folder.rpartition("/")
        if not folder.startswith("checkpoints/") and folder.count("/") != 1:
            continue  # This is one of an output's own files.
        if last.startswith("step-"):
            if f"{parent}/aside/{last}" in listing:
                continue
            with suppress(ValueError, KeyError, TypeError):
                if (fields := json.loads(source.read(name) or ""))["format"] <= FORMAT:
                    found.append(OutputFiles(folder, dict(fields["files"]), {}, (name, fields)))
                    continue
        elif made := ArtifactStore(source).read_manifest(parent, last):
            fields = made.model_dump(mode="json") | {"claimed": True}
            found.append(OutputFiles(made.location, made.files, made.derived, (name, fields)))
            continue
        report.damaged.append(source.address(folder))
    return found


def _copy_file(source: Storage, target: Storage, folder: str, name: str, digest: str) -> int:
    with source.open_file(folder, name, digest) as path, target.staging_folder(folder) as local:
        (copy := local / name).parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copyfile(path, copy)
        size = copy.stat().st_size
        target.persist(folder, [name])
        if target.remote:
            copy.unlink()
    return size


def _copy_output(source: Storage, target: Storage, output: OutputFiles) -> list[int]:
    """Copy what the target lacks of an output, and return the sizes of the copied files."""
    folder, files = output.folder, {**output.files, **output.derived}
    name, fields = output.manifest or ("", {})
    etags: Digests = {}
    with suppress(ValueError, KeyError, TypeError):
        earlier = json.loads((target.read(name) if name else None) or "")
        etags = earlier["etags"] if earlier.get("attempt") == fields.get("attempt") else {}
    present = {file: files[file] for file in target.list_files(folder) if file in files}
    missing = [file for file in files if file not in present]
    if present and not target.verify(folder, present, etags):
        missing += [n for n, digest in present.items() if not target.verify(folder, {n: digest})]

    def copy(file: str) -> int | None:
        try:
            return _copy_file(source, target, folder, file, files[file])
        except DamagedError:
            if file in output.files:
                raise
            return None

    with ThreadPoolExecutor(THREADS) as pool:
        sizes = dict(zip(missing, pool.map(copy, missing), strict=True))
    copied = {file: size for file, size in sizes.items() if size is not None}
    if copied and not target.verify(folder, {file: files[file] for file in copied}):
        raise MixlabError(
            f"What was written to {target.address(folder)} reads back differently. "
            "Check that store, and run the transfer again."
        )
    if name and not etags:
        arrived = {n: entry for n, entry in target.list_files(folder).items() if n in files}
        fields["etags"] = {n: entry.etag for n, entry in arrived.items() if entry.etag}
        fields["sizes"] = {n: entry.size for n, entry in arrived.items()}
        with suppress(FileExistsError):  # The target's own output of that step stays.
            target.write(name, json.dumps(fields, indent=2), replace=False)
    return [*copied.values()]


def copy_store(
    source: Storage,
    target: Storage,
    reported: Iterable[OutputFiles],
    progress: Callable[[int, int], None],
) -> CopyReport:
    """Copy all outputs and reports, and the proposals of searches.

    `reported` has the outputs that lineage knows. Those that `gc` has removed are skipped.
    """
    report, listing = CopyReport(), source.list_files("")
    outputs = {output.folder: output for output in _outputs(source, listing, report)}
    for output in reported:
        if any(f"{output.folder}/{name}" in listing for name in output.files):
            outputs.setdefault(output.folder, output)

    def copy(output: OutputFiles) -> list[int]:
        try:
            return _copy_output(source, target, output)
        except DamagedError:
            report.damaged.append(source.address(output.folder))
            return []

    with ThreadPoolExecutor(THREADS) as pool:
        for done, sizes in enumerate(pool.map(copy, outputs.values()), 1):
            report.files, report.bytes = report.files + len(sizes), report.bytes + sum(sizes)
            progress(done, len(outputs))

    texts = {"reports": ".html", "proposals": ".json"}
    sizes_there = {
        f"{f}/{n}": entry.size for f in texts for n, entry in target.list_files(f).items()
    }
    for name, entry in listing.items():
        suffix = texts.get(name.partition("/")[0])
        if suffix and name.endswith(suffix) and sizes_there.get(name) != entry.size:
            target.write(name, text := source.read(name) or "")
            if target.read(name) != text:
                raise MixlabError(f"{target.address(name)} reads back differently. Try again.")
            report.files, report.bytes = report.files + 1, report.bytes + entry.size
    return report
