"""Files on the Hugging Face Hub, each pinned to the commit at which it was listed."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mixlab.errors import InputError, MixlabError, UnavailableError
from mixlab.storage.memo import remote_digest

_ADDRESS = re.compile(r"hf://(?:(dataset|model)s/)?([\w.-]+(?:/[\w.-]+)?)(?:@([^/]+))?(?:/(.*))?")


def _refused(address: str) -> MixlabError:
    return MixlabError(
        f"The Hub refuses access to {address}. Check the name, accept its terms and set HF_TOKEN "
        "(on every node of a cluster), or name a folder that has it."
    )


@contextmanager
def explained(address: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise _refused(address) from None
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.EntryNotFoundError,
        errors.HFValidationError,
    ):
        raise InputError(
            f"the Hub has no {address}, or it is private. Correct the name, or set HF_TOKEN "
            "(on every node of a cluster)."
        ) from None
    except Exception as error:
        if not isinstance(error, OSError) and "http" not in type(error).__module__:
            raise
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise _refused(address) from None
        raise UnavailableError(
            f"The Hub does not answer for {address} ({type(error).__name__}). "
            "Check the network, or download it and name its folder."
        ) from None


class HubFile(NamedTuple):
    kind: str
    repository: str
    commit: str
    key: str
    size: int
    blob: str
    sha256: str | None
    """The Hub knows it for large files."""

    def __str__(self) -> str:
        return f"hf://{self.kind}s/{self.repository}@{self.commit}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def open(self, _mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 8 << 20)

    def download(self) -> Path:
        """Into Hugging Face's own cache, which other tools share."""
        from huggingface_hub import hf_hub_download

        with explained(str(self)):
            where = {"repo_type": self.kind, "revision": self.commit}
            return Path(hf_hub_download(self.repository, self.key, **where))  # type: ignore[call-overload]

    def digest(self) -> str:
        return self.sha256 or remote_digest(f"hub/{self.blob}", self.open)


class _Stream(io.RawIOBase):
    """Each read is one request for a range."""

    def __init__(self, file: HubFile) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        file, start = self.file, self.position
        if (end := min(file.size, start + len(buffer))) <= start:
            return 0
        url = hf_hub_url(file.repository, file.key, repo_type=file.kind, revision=file.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        with explained(str(file)):
            answer = http_backoff("GET", url, headers=headers, follow_redirects=True)
            hf_raise_for_status(answer)
        data = answer.content if answer.status_code == 206 else answer.content[start:end]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def listing(address: str) -> tuple[list[HubFile], str]:
    """The files under the folders that the address starts with, and the path that it names."""
    from huggingface_hub import HfApi, RepoFile

    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError("a Hub address is hf://datasets/OWNER/NAME[@REVISION]/PATH. Correct it.")
    kind, repository, revision, key = match[1] or "model", match[2], match[3], match[4] or ""
    folder, hub = re.split(r"[*?[]", key)[0].rpartition("/")[0] or None, HfApi()
    with explained(address):
        commit = str(hub.repo_info(repository, repo_type=kind, revision=revision, timeout=60).sha)
        tree = hub.list_repo_tree(
            repository, folder, recursive=True, revision=commit, repo_type=kind
        )
        files = [each for each in tree if isinstance(each, RepoFile)]
    return [
        HubFile(
            kind, repository, commit, f.path, f.size, f.blob_id, f.lfs.sha256 if f.lfs else None
        )
        for f in files
    ], key
