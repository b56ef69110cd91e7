"""Read the manifests of Hugging Face data sets and Delta tables, and recognise tools' leftovers."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import yaml

from mixlab.data.formats.json_text import parse_object
from mixlab.data.reading.splits import choose_splits
from mixlab.data.sources.locations import SourceFile, filter_by_glob
from mixlab.errors import InputError

MAX_BYTES = 20 * 10**6
_LEFTOVER = re.compile(
    # Spark, Databricks, Delta, Dask, pyarrow and macOS
    r"(^|/)(_temporary|_spark_metadata|_delta_log|_change_data|__MACOSX)/"
    r"|(^|/)(_(common_)?metadata|_SUCCESS|_(started|committed)_\w+)$|_\$folder\$$"
    # datatrove's and Megatron's side files
    r"|\.ds\.(index|loss|metadata)$|-GPTDataset-|-BlendedDataset-|_indexmap_\w+_idx\.npy$"
)
_DATATROVE_LOG = r"(logs/.*|slurm_logs/.*|stats/\d+\.json|completions/\d+|[^/]*\.(json|pik|slurm))"
_MAP_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}\w*\.arrow$")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)

Files = Mapping[str, SourceFile]
"""A source's files, by their paths within it."""
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_REMEDY = "Write the table out as plain Parquet, and name that folder."


class Manifest(NamedTuple):
    """The data files that a tool lists for one folder."""

    folder: str
    """The folder's path with a closing slash, or an empty string for the source's root."""
    listed: set[str]
    """The data files, by their paths within the source."""
    reason: str
    """The reason why any other file in the folder is skipped."""


def leftovers(files: Files) -> set[str]:
    """Return the logs, summaries, caches and unfinished files that tools never read as data."""
    found = set(filter(_LEFTOVER.search, files))
    arrow = {name for name in files if name.endswith(".arrow")}
    if (caches := set(filter(_MAP_CACHE.search, arrow))) != arrow:
        found |= caches
    for folder in _folders_with("executor.json", files):
        if "pipeline" in _json_object(files[f"{folder}executor.json"]):
            found |= set(filter(re.compile(re.escape(folder) + _DATATROVE_LOG).fullmatch, files))
    return found


def has_manifest(files: Files) -> bool:
    """Return whether the source's own folder is a saved data set or a table."""
    return (
        "dataset_dict.json" in files
        or "_data_files" in _json_object(files.get("state.json"))
        or any(name.startswith("_delta_log/") for name in files)
        or bool(_configs(files, ""))
    )


def manifests(files: Files, label: str) -> Iterator[Manifest]:
    """Yield the manifests of the source's folder and of its subfolders."""
    try:
        yield from _saved_datasets(files, label)
        yield from _cards(files, label)
        yield from _tables(files, label)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{label} has a damaged state.json, data set card or Delta log ({error!r}). Copy it "
            "again, or name the data files with a glob."
        ) from None


def _folders_with(name: str, files: Files) -> list[str]:
    return [path.removesuffix(name) for path in files if path.rpartition("/")[2] == name]


def _text(file: SourceFile | None) -> str:
    if file is None:
        return ""
    with file.path.open("rb") as opened:
        return opened.read(MAX_BYTES).decode("utf-8-sig", "replace")


def _json_object(file: SourceFile | None) -> dict[str, Any]:
    return parse_object(_text(file)) or {}


def _complete(folder: str, listed: set[str], files: Files, label: str) -> Manifest:
    if missing := sorted(name for name in listed if folder + name not in files):
        raise InputError(
            f"{label}/{folder}{missing[0]} belongs to the data set and is missing. Copy the "
            "folder again, or name the files that you have with a glob."
        )
    return Manifest(folder, {folder + name for name in listed}, "leftover")


def _saved_datasets(files: Files, label: str) -> Iterator[Manifest]:
    """Yield the files that `datasets.load_from_disk` would read."""
    unread: tuple[str, ...] = ()
    for folder in _folders_with("dataset_dict.json", files):
        splits = _json_object(files[f"{folder}dataset_dict.json"]).get("splits", [])
        chosen = choose_splits(splits, f"{label}/{folder}") if splits else []
        for other in (f"{folder}{split}/" for split in splits if split not in chosen):
            unread += (other,)
            yield Manifest(other, set(), "other_split")
    for folder in _folders_with("state.json", files):
        state = _json_object(files[f"{folder}state.json"])
        if not state and f"{folder}dataset_info.json" in files:
            raise ValueError(f"{folder}state.json is no JSON object")
        if "_data_files" not in state or folder.startswith(unread):
            continue
        if state.get("_indices_data_files"):
            raise InputError(
                f"{label}/{folder} was saved with a selection of its rows. Load it with "
                "`datasets`, call `flatten_indices`, and save it again."
            )
        yield _complete(folder, {each["filename"] for each in state["_data_files"]}, files, label)


def _tables(files: Files, label: str) -> Iterator[Manifest]:
    logs: dict[str, dict[str, SourceFile]] = {}
    for name, file in files.items():
        if found := re.fullmatch(r"(.*/|)_delta_log/([^/]+)", name):
            logs.setdefault(found[1], {})[found[2]] = file
        if found := re.fullmatch(r"(.*/|)metadata/[^/]+\.metadata\.json", name):
            logs.setdefault(found[1], {})
    for folder, log in logs.items():
        if not log:
            raise InputError(
                f"{label}/{folder} is an Iceberg table, which also keeps deleted rows' files. "
                "Write it out as plain Parquet, and name that folder."
            )
        yield _complete(folder, _live_files(log, f"{label}/{folder}"), files, label)


def _configs(files: Files, folder: str) -> list[dict[str, Any]]:
    """Return the configs that a Hub data set's card declares."""
    if front := _FRONT_MATTER.match(_text(files.get(f"{folder}README.md"))):
        with suppress(yaml.YAMLError, ValueError, AttributeError, TypeError, RecursionError):
            configs = yaml.safe_load(front[1]).get("configs") or []
            return [each for each in configs if each.get("data_files") or each.get("data_dir")]
    return []


def _split_files(config: Mapping[str, Any], names: list[str]) -> dict[str, set[str]]:
    """Return the files of each split of a config, for the splits that have any among `names`."""
    given = config.get("data_files") or "**"
    entries = given if isinstance(given, list) else [given]
    splits: dict[str, set[str]] = {}
    for entry in entries:
        split, paths = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        for path in paths if isinstance(paths, list) else [paths]:
            glob = f"{config.get('data_dir') or ''}/{path}"
            parts = [part for part in glob.split("/") if part not in ("", ".")]
            if found := set(filter_by_glob(names, parts)):
                splits.setdefault(str(split), set()).update(found)
    return splits


def _cards(files: Files, label: str) -> Iterator[Manifest]:
    """Yield the files that `datasets.load_dataset` would read, among the downloaded configs."""
    for folder in _folders_with("README.md", files):
        if not (configs := _configs(files, folder)):
            continue
        names = [name.removeprefix(folder) for name in files if name.startswith(folder)]
        defaults = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
        for candidates in (defaults[:1], configs):
            if present := [(c, found) for c in candidates if (found := _split_files(c, names))]:
                break
        if len(present) > 1:
            listed = ", ".join(str(config.get("config_name")) for config, _ in present[:8])
            raise InputError(
                f"{label}/{folder} has {len(present)} configs ({listed}) and no default. Name "
                "one's folder in the path, or the files of several with a glob."
            )
        for _, splits in present:
            chosen = choose_splits(splits, f"{label}/{folder}")
            yield Manifest(folder, {folder + n for s in chosen for n in splits[s]}, "other_split")


def _live_files(log: Mapping[str, SourceFile], label: str) -> set[str]:
    """Return the paths in a Delta table's latest version, given the files of its `_delta_log`."""
    live: dict[str, Any] = {}
    settings: dict[str, str] = {}
    for actions in _versions(log, label):
        for action in actions:  # One version may remove a file and add it again.
            if removed := action.get("remove"):
                live.pop(removed["path"], None)
        for action in actions:
            if added := action.get("add"):
                live[added["path"]] = added.get("deletionVector")
            if metadata := action.get("metaData"):
                settings = dict(metadata.get("configuration") or {})
            if action.get("sidecar"):
                raise InputError(f"{label} is a Delta table with V2 checkpoints. {_REMEDY}")
    if any(live.values()):
        raise InputError(f"{label} is a Delta table with deletion vectors. {_REMEDY}")
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(f"{label} is a Delta table with column mapping. {_REMEDY}")
    return set(map(unquote, live))


def _versions(log: Mapping[str, SourceFile], label: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the actions of the last complete checkpoint, and of each commit after it."""
    commits = {int(found[1]): log[found[0]] for found in map(_COMMIT.fullmatch, log) if found}
    checkpoints: dict[tuple[int, int], list[SourceFile]] = {}
    for found in filter(None, map(_CHECKPOINT.fullmatch, log)):
        checkpoints.setdefault((int(found[1]), int(found[2] or 1)), []).append(log[found[0]])
    whole = [key for key, parts in checkpoints.items() if len(parts) == key[1]]
    last = max(whole, default=(-1, 0))
    if whole:
        yield [row for part in checkpoints[last] for row in _checkpoint_rows(part)]
    for version in range(last[0] + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise InputError(
                f"{label} is a Delta table whose log lacks version {version}. Copy it again."
            )
        with commits[version].path.open("rb") as lines:
            yield [json.loads(line) for line in lines if line.strip()]


def _checkpoint_rows(file: SourceFile) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    wanted = ["add.path", "add.deletionVector", "metaData.configuration", "sidecar"]
    with file.path.open("rb") as stream:
        return list(pq.ParquetFile(stream).read(wanted, use_threads=False).to_pylist())
