"""Download a server's files into this machine's cache, resuming them and checking their digests."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mixlab.errors import MixlabError, UnavailableError
from mixlab.files import file_digest, file_lock
from mixlab.remote.client import Client
from mixlab.remote.messages import ServedFile
from mixlab.retry import announce, announce_if_slow, with_retries
from mixlab.storage import cache
from mixlab.usercode.contents import has_digest

_ANNOUNCED_BYTES = 50 * 10**6


def _append_rest(client: Client, file: ServedFile, partial: Path) -> bool:
    """Append what `partial` lacks, and return False if the connection broke after some progress."""
    start, received = partial.stat().st_size, 0
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers |= {"Range": f"bytes={start}-", "If-Range": f'"{file.sha256}"'}
    try:
        with client.stream(file.url, headers) as answer:
            if answer.status_code == 416:  # Nothing follows the bytes that are here.
                return True
            cache.make_room(size := int(answer.headers.get("Content-Length", 0)))
            if size > _ANNOUNCED_BYTES:
                announce(f"Fetching {size / 10**6:,.0f} MB of {file.name}.")
            with partial.open("ab" if answer.status_code == 206 else "wb") as written:
                for chunk in answer.iter_bytes():
                    received += written.write(chunk)
    except UnavailableError:
        # The time that retries may take counts from the last progress, and not from the start.
        if received and partial.stat().st_size > start:
            return False
        raise
    return True


def _download(client: Client, file: ServedFile, partial: Path) -> None:
    """Fill `partial`. If an earlier command left wrong bytes in it, start again once."""
    for _ in range(1 + partial.exists()):
        partial.touch()
        while not with_retries(_append_rest)(client, file, partial):
            pass
        if file_digest(partial) == file.sha256:
            return
        partial.unlink()
    raise MixlabError(
        f"{file.name} from {client.url} does not have the digest that the server gave for it, and "
        "was discarded. Try again, and check any proxy in between."
    )


@contextmanager
def _cached_file(client: Client, file: ServedFile) -> Iterator[Path]:
    """Yield the cache's copy of a file. It is kept by its digest, so models can share it."""
    with cache.use_folder(f"server:{file.sha256}") as folder:
        waiting = announce_if_slow(f"Waiting for another process that fetches {file.name}.")
        with file_lock(folder / "lock", waiting):
            if not has_digest(path := folder / "content", file.sha256):
                _download(client, file, partial := folder / "partial")
                partial.replace(path)
        yield path


@contextmanager
def download_files(client: Client, files: Sequence[ServedFile]) -> Iterator[Path]:
    """Yield a temporary folder of links to the files. Only those not in the cache are fetched."""
    with tempfile.TemporaryDirectory(prefix="mixlab-") as folder, ExitStack() as stack:
        for file in files:
            (link := Path(folder, file.name)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(stack.enter_context(_cached_file(client, file)).absolute())
        yield Path(folder)
