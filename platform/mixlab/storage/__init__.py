"""Store artifacts in a folder or an S3 bucket, behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.storage.bucket import S3Storage
from mixlab.storage.folder import FolderStorage
from mixlab.storage.storage import Storage
from mixlab.variables import variables

__all__ = ["Storage", "artifact_storage", "storage_at", "use_storage"]

_IN_USE = ContextVar[Storage | None]("storage in use", default=None)


def artifact_storage(*, patient: bool = False) -> Storage:
    """Return the storage that MIXLAB_ARTIFACTS names. With `patient`, it retries during outages."""
    return _IN_USE.get() or storage_at(variables().artifacts, patient=patient)


@contextmanager
def use_storage(storage: Storage) -> Iterator[None]:
    """Put this storage in place of the environment's, in this thread, until the block ends."""
    token = _IN_USE.set(storage)
    try:
        yield
    finally:
        _IN_USE.reset(token)


def storage_at(address: str, *, patient: bool = False) -> Storage:
    """Return the storage at an address, or the default folder in MIXLAB_HOME if it is empty."""
    address = address.strip().removeprefix("file://")
    if address.startswith("s3://"):
        return S3Storage(address, patient=patient)
    if "://" in address:
        raise InputError("MIXLAB_ARTIFACTS must be a folder or s3://BUCKET/PREFIX. Correct it.")
    return FolderStorage(Path(address).expanduser().absolute() if address else home() / "artifacts")
