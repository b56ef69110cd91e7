"""List and read files on the Hugging Face Hub, pinned to the commit at which they were listed.

Files in Hugging Face's cache are read from there. Listings and range reads are requested here,
because the library's listings have no time limit, and `HfFileSystem` retries on its own schedule
and does not read from the cache.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from mixlab.errors import InputError, MixlabError, ThrottledError, UnavailableError, root_cause
from mixlab.files import file_digest
from mixlab.retry import retry_briefly, with_retries
from mixlab.storage.memo import memoized
from mixlab.storage.ranges import open_in_blocks

_ADDRESS = re.compile(
    r"hf://(?:(dataset|model)s/)?([\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)
BLOCK_BYTES = 4 << 20
_MAX_RESOLVE_SECONDS = 60
_FEW_FOLDERS = 16
_MAX_SETTINGS_BYTES = 200 * 10**6
_OR_FOLDER = "or download it and name its folder."


def _get(url: str, address: str, headers: dict[str, str] | None = None) -> Any:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    with _translate_errors(address):
        headers, seconds = build_hf_headers(headers=headers), constants.HF_HUB_DOWNLOAD_TIMEOUT
        answer = get_session().get(url, headers=headers, timeout=seconds, follow_redirects=True)
        hf_raise_for_status(answer)
        return answer


class HubFile(NamedTuple):
    """One file of a Hub repository at one commit."""

    kind: str
    repository: str
    commit: str
    key: str
    size: int
    blob: str
    sha256: str | None
    """The SHA-256, which the Hub reports only for large files."""

    def __str__(self) -> str:
        return f"hf://{self.kind}s/{self.repository}@{self.commit}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def _describes_model(self) -> bool:
        is_small = self.size <= _MAX_SETTINGS_BYTES
        return self.kind == "model" and self.key.endswith((".json", ".jinja")) and is_small

    def open(self, _mode: str = "rb") -> io.BufferedReader:
        """Open the file. A model's settings and tokenizer are cached, and data is streamed."""
        from huggingface_hub import try_to_load_from_cache

        where: Any = {"repo_type": self.kind, "revision": self.commit}
        cached = try_to_load_from_cache(self.repository, self.key, **where)
        if isinstance(cached, str) and Path(cached).stat().st_size == self.size:
            return Path(cached).open("rb")
        if self._describes_model:
            try:
                return self.download().open("rb")
            except UnavailableError:
                raise
            except MixlabError:  # The cache may be read-only. Any other cause shows again below.
                pass
        return open_in_blocks(self._read, self.size, BLOCK_BYTES, held=16)

    @with_retries
    def _read(self, start: int, end: int) -> bytes:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.repository, self.key, repo_type=self.kind, revision=self.commit)
        answer = _get(url, str(self), {"Range": f"bytes={start}-{end - 1}"})
        data: bytes = answer.content if answer.status_code == 206 else answer.content[start:end]
        if len(data) != end - start:
            raise _no_answer(str(self), "its answer was cut short")
        return data

    @with_retries
    def download(self) -> Path:
        """Download the file into Hugging Face's cache, which other tools share."""
        from huggingface_hub import hf_hub_download

        with _translate_errors(str(self)):
            where = {"repo_type": self.kind, "revision": self.commit}
            return Path(hf_hub_download(self.repository, self.key, **where))  # type: ignore[call-overload]

    def digest(self) -> str:
        if self._describes_model:  # Every file in a model's key must be available offline.
            self.open().close()
        return self.sha256 or str(memoized(f"hub/{self.blob}", partial(file_digest, self)))


def split_address(address: str) -> tuple[str, str, str, str]:
    """Return an address's kind of repository, its repository, its revision and its path."""
    match = _ADDRESS.fullmatch(address)
    if not match or {"", ".."} & {*(revision := unquote(match[3] or "main")).split("/")}:
        raise InputError("a Hub address is hf://datasets/OWNER/NAME[@REVISION]/PATH. Correct it.")
    return match[1] or "model", match[2], revision, match[4] or ""


def list_files(address: str, *, as_source: bool = False) -> tuple[list[HubFile], str]:
    """Return a list of files that includes all that the address names, and the address's path."""
    kind, repository, revision, key = split_address(address)
    commit, failure = _resolve(address, kind, repository, revision)
    tree = _RepositoryTree(address, kind, repository, commit)

    def fetch() -> list[HubFile]:
        if failure:
            raise failure
        return tree.fetch(key)

    try:
        return [HubFile(*each) for each in memoized(f"hub tree/{tree.url}/{key}", fetch)], key
    except (UnavailableError, OfflineError):
        files, is_complete = tree.cached()
        # Without the full list, a folder of data might silently lack some of its files.
        is_model = kind == "model" and not as_source
        if is_complete or (files and is_model) or any(file.key == key for file in files):
            return files, key
        raise


def _resolve(
    address: str, kind: str, repository: str, revision: str
) -> tuple[str, MixlabError | None]:
    """Return a revision's commit, and the Hub's error if the commit had to come from the cache."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import RevisionResolutionError

    class Hub(HfApi):
        def repo_info(self, *args: Any, **options: Any) -> Any:
            options["timeout"] = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_RESOLVE_SECONDS)
            return retry_briefly(
                partial(_translate_errors(address)(super().repo_info), *args, **options)
            )

    resolve = partial(Hub().resolve_revision, repository, repo_type=kind, revision=revision)
    try:
        with _translate_errors(address):
            return resolve().resolved, None
    except (UnavailableError, OfflineError) as failure:
        with suppress(RevisionResolutionError):
            return resolve(local_files_only=True).resolved, failure
        raise


class _RepositoryTree(NamedTuple):
    """The file listing of a repository at one commit."""

    address: str
    kind: str
    repository: str
    commit: str

    @property
    def url(self) -> str:
        from huggingface_hub import constants

        return f"{constants.ENDPOINT}/api/{self.kind}s/{self.repository}/tree/{self.commit}"

    def _file(self, key: str, size: int, blob: str, sha256: str | None) -> HubFile:
        return HubFile(self.kind, self.repository, self.commit, key, size, blob, sha256)

    def _entries(self, folder: str, *, recursive: bool) -> list[dict[str, Any]]:
        url = f"{self.url}/{quote(folder, safe='')}".rstrip("/") + f"?recursive={recursive}".lower()
        entries = []
        while url:
            page = retry_briefly(partial(_get, url, self.address))
            with _translate_errors(self.address):
                entries += page.json()
            url = page.links.get("next", {}).get("url")
        return entries

    def fetch(self, key: str) -> list[HubFile]:
        """List the files that a path or glob can match, without listing the whole repository."""
        literal, entries = re.split(r"[*?[]", key)[0], []
        if literal == key:
            with suppress(InputError):  # The path is a file, or does not exist.
                entries = self._entries(key.rstrip("/"), recursive=True)
        if not entries:
            parent = literal.rpartition("/")[0]
            part = key[len(parent) :].lstrip("/").partition("/")[0]
            entries = self._entries(parent, recursive=part == "**")
            names = (each["path"] for each in entries if each["type"] != "file" and part != "**")
            folders = [n for n in names if _matches(n.rpartition("/")[2], part)]
            for folder in folders if len(folders) <= _FEW_FOLDERS else [parent]:
                entries += self._entries(folder, recursive=True)
        return [
            self._file(each["path"], each["size"], each["oid"], (each.get("lfs") or {}).get("oid"))
            for each in entries
            if each["type"] == "file"
        ]

    def cached(self) -> tuple[list[HubFile], bool]:
        """Return the cached files, and whether the list is complete, as after `hf download`."""
        from huggingface_hub import constants, get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
        from huggingface_hub.file_download import repo_folder_name

        folder = repo_folder_name(repo_id=self.repository, repo_type=self.kind)
        snapshot = Path(constants.HF_HUB_CACHE, folder, "snapshots", self.commit).expanduser()
        files = {}
        for path in filter(Path.is_file, snapshot.rglob("*")):
            key = path.relative_to(snapshot).as_posix()
            # A blob is named by its git id, or by its SHA-256 if it is large.
            blob = path.readlink().name if path.is_symlink() else f"{self.commit}/{key}"
            sha256 = blob if re.fullmatch("[0-9a-f]{64}", blob) else None
            files[key] = self._file(key, path.stat().st_size, blob, sha256)
        try:
            tree = get_cached_repo_tree(self.repository, repo_type=self.kind, revision=self.commit)
        except CachedRepoTreeNotFoundError:
            return list(files.values()), False
        listed = [files.get(f.path) or self._file(f.path, f.size, f.blob_id, None) for f in tree]
        return listed, True


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class OfflineError(MixlabError):
    """HF_HUB_OFFLINE is set, and the Hub's cache does not have the file."""


@contextmanager
def _translate_errors(address: str) -> Iterator[None]:
    """Raise the Hub library's errors as mixlab errors that name the address and a remedy."""
    try:
        yield
    except MixlabError:
        raise
    except Exception as error:
        if (known := _translate(address, error)) is None:
            raise
        raise known from None


def _no_answer(address: str, cause: str) -> UnavailableError:
    return UnavailableError(
        f"The Hub does not answer for {address} ({cause}). Check the network, {_OR_FOLDER}"
    )


def _missing(address: str) -> InputError:
    return InputError(
        f"the Hub has no {address}, or it is private. Correct the name, or set HF_TOKEN "
        "(on every node of a cluster)."
    )


def _translate(address: str, error: BaseException) -> MixlabError | None:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx

    if isinstance(error, errors.LocalEntryNotFoundError):  # It wraps any failed request.
        error = error.__cause__ or error
    if isinstance(full_disk := root_cause(error), MixlabError):
        return full_disk
    if isinstance(error, errors.OfflineModeIsEnabled):
        return OfflineError(
            f"HF_HUB_OFFLINE is set, and the Hub's cache does not have all of {address}. Fetch it "
            "with `hf download` where there is a network, or unset HF_HUB_OFFLINE."
        )
    if isinstance(error, errors.HfHubHTTPError):
        return _refusal(address, error)
    if isinstance(error, errors.HFValidationError):
        return _missing(address)
    name = type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return MixlabError(
            f"The Hub's certificate is not trusted, for {address}. Set SSL_CERT_FILE to its "
            "authority's, or correct HF_ENDPOINT."
        )
    lost = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError)
    if isinstance(error, lost) or (
        isinstance(error, httpx.ProxyError) and re.match(r"50[234]", str(error))
    ):
        return _no_answer(address, name)
    if isinstance(error, httpx.HTTPError | errors.FileMetadataError | json.JSONDecodeError):
        return MixlabError(
            f"The Hub cannot be asked for {address} ({name}). Check HF_ENDPOINT, HF_TOKEN and the "
            "proxy's settings."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return MixlabError(
            f"{address} cannot be kept in the Hub's cache, {constants.HF_HUB_CACHE} "
            f"({error.strerror}). Set HF_HUB_CACHE to a folder that you can write in."
        )
    # Any other OSError is an interrupted download.
    return _no_answer(address, name) if isinstance(error, OSError) else None


def _refusal(address: str, error: Any) -> MixlabError:
    from huggingface_hub import errors

    status = error.response.status_code
    missing = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
    is_gated = isinstance(error, errors.GatedRepoError)
    if not is_gated and (isinstance(error, missing) or status == 404):
        return _missing(address)
    if isinstance(error, errors.DisabledRepoError):
        return MixlabError(f"The Hub has disabled {address}. Name another copy of it.")
    if isinstance(error, errors.EgressLimitError) or status == 402:
        return MixlabError(
            f"The Hub's limit on downloads (egress) is reached for {address} ({status}). Set "
            f"HF_TOKEN to that of an account with more, {_OR_FOLDER}"
        )
    if status in (401, 403):
        return MixlabError(
            f"The Hub refuses access to {address}. Check the name, accept its terms and set "
            "HF_TOKEN (on every node of a cluster), or name a folder that has it."
        )
    if status == 429:
        return ThrottledError(
            f"The Hub's rate limit is reached for {address} (429). Try again in five minutes, or "
            "set HF_TOKEN for a higher limit."
        )
    if status == 408 or (status >= 500 and status != 501):
        return ThrottledError(
            f"The Hub does not answer for {address} ({status}). Try again later, {_OR_FOLDER}"
        )
    said = " ".join((error.server_message or error.response.reason_phrase).split())
    return MixlabError(
        f"The Hub refused the request for {address} ({status}: {said:.200}). Check the address "
        "and HF_ENDPOINT."
    )
