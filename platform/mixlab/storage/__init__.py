"""Where files are kept: a folder or an S3 bucket, behind one interface."""

from pathlib import Path

from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.storage.bucket import S3Storage
from mixlab.storage.folder import FolderStorage
from mixlab.storage.storage import Storage
from mixlab.variables import variables

__all__ = ["Storage", "artifact_storage", "storage_at"]


def artifact_storage(*, patient: bool = False) -> Storage:
    """The one that MIXLAB_ARTIFACTS names. A patient one sits out an outage."""
    return storage_at(variables().artifacts, patient=patient)


def storage_at(address: str, *, patient: bool = False) -> Storage:
    """With no address, the folder in the home."""
    address = address.strip().removeprefix("file://")
    if address.startswith("s3://"):
        return S3Storage(address, patient=patient)
    if "://" in address:
        raise InputError("MIXLAB_ARTIFACTS must be a folder or s3://BUCKET/PREFIX. Correct it.")
    return FolderStorage(Path(address).expanduser().absolute() if address else home() / "artifacts")
