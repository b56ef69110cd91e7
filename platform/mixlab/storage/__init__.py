"""Store artifacts in a folder or an S3 bucket, behind one interface."""

from pathlib import Path

from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.storage.bucket import S3Storage
from mixlab.storage.folder import FolderStorage
from mixlab.storage.storage import Storage
from mixlab.variables import variables

__all__ = ["Storage", "artifact_storage", "storage_at"]


def artifact_storage(*, patient: bool = False) -> Storage:
    """Return the storage that MIXLAB_ARTIFACTS names. With `patient`, it retries during outages."""
    return storage_at(variables().artifacts, patient=patient)


def storage_at(address: str, *, patient: bool = False) -> Storage:
    """Return the storage at an address, or the default folder in MIXLAB_HOME if it is empty."""
    address = address.strip().removeprefix("file://")
    if address.startswith("s3://"):
        return S3Storage(address, patient=patient)
    if "://" in address:
        raise InputError("MIXLAB_ARTIFACTS must be a folder or s3://BUCKET/PREFIX. Correct it.")
    return FolderStorage(Path(address).expanduser().absolute() if address else home() / "artifacts")
