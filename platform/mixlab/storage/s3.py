"""List, read and write objects in S3 or an S3-compatible store."""

import io
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mixlab.errors import InputError
from mixlab.files import file_digest
from mixlab.storage.memo import memoized
from mixlab.storage.ranges import open_in_blocks
from mixlab.storage.s3_requests import CONNECTIONS, DeniedError, Purpose, request

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
PAGE = 1000
BLOCK_BYTES = 2 << 20
PART_BYTES = 16 << 20
COPY_PART_BYTES = 1 << 30  # S3 copies at most 5 GB in one request.
_READING = threading.BoundedSemaphore(CONNECTIONS)
_ADDRESS = re.compile(r"s3://([\w.-]+)(?:/(.*))?", re.ASCII)


def split_address(address: str) -> tuple[str, str]:
    """Return the bucket and the key of an `s3://` address."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError(
            "an S3 address is s3://BUCKET/KEY, with credentials in the environment. Correct it."
        )
    return match[1], match[2] or ""


class S3Object(NamedTuple):
    """One version of an object, which can be opened like a file."""

    bucket: str
    key: str
    size: int
    etag: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def open(self, _mode: str = "rb") -> io.BufferedReader:
        """Open this version. Reading raises FileExistsError if the object has been replaced."""
        read = partial(S3Location(self.bucket, self.key, patient=True).read, etag=self.etag)
        if self.key.endswith(".parquet"):  # Its reader skips columns, and seeks back.
            return open_in_blocks(read, self.size, BLOCK_BYTES, held=16)
        return open_in_blocks(read, self.size, 2 * BLOCK_BYTES, held=2)

    def digest(self) -> str:
        """Return the object's SHA-256, which is computed again only if its ETag or size changes."""
        return str(memoized(ascii(tuple(self)), partial(file_digest, self)))


@dataclass(frozen=True)
class S3Location:
    """A key or a prefix of keys, without a fixed version."""

    bucket: str
    key: str
    patient: bool = False

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "S3Location":
        return S3Location(self.bucket, f"{self.key}/{name}", self.patient)

    def request(self, call: "Callable[[S3Client, str, str], T]", purpose: Purpose = "read") -> T:
        """Run `call(client, bucket, key)` with retries."""
        return request(str(self), lambda c: call(c, self.bucket, self.key), self.patient, purpose)

    def head(self) -> S3Object:
        found = self.request(lambda c, b, k: c.head_object(Bucket=b, Key=k))
        return S3Object(self.bucket, self.key, found["ContentLength"], found["ETag"])

    def read(self, start: int, end: int, etag: str | None = None) -> bytes:
        """Read a range. Raise FileExistsError if the object has another ETag or is too short."""
        asked: Any = {"Range": f"bytes={start}-{end - 1}"} | ({"IfMatch": etag} if etag else {})

        def get(client: "S3Client", bucket: str, key: str) -> bytes:
            with _READING:
                return client.get_object(Bucket=bucket, Key=key, **asked)["Body"].read()

        if len(data := self.request(get)) != end - start:
            raise FileExistsError(17, "The object is not as it was", str(self))
        return data

    def read_all(self) -> bytes:
        return self.request(lambda c, b, k: c.get_object(Bucket=b, Key=k)["Body"].read())

    def write(self, data: bytes, purpose: Purpose = "transfer", **condition: Any) -> None:
        self.request(lambda c, b, k: c.put_object(Bucket=b, Key=k, Body=data, **condition), purpose)

    def upload(self, path: Path) -> None:
        def send(client: "S3Client", bucket: str, key: str) -> None:
            with path.open("rb") as file:
                client.upload_fileobj(file, bucket, key, Config=_in_parts(PART_BYTES))

        self.request(send, "transfer")

    def copy_from(self, source: "S3Location") -> None:
        old: Any = {"Bucket": source.bucket, "Key": source.key}
        parts = _in_parts(COPY_PART_BYTES)
        self.request(lambda c, b, k: c.copy(old, b, k, Config=parts), "transfer")


def _in_parts(size: int) -> Any:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(multipart_threshold=size, multipart_chunksize=size)


def list_objects(bucket: str, prefix: str, *, patient: bool = False) -> list[S3Object]:
    """Return the objects under a prefix, without the folder markers that consoles create."""

    found: list[S3Object] = []
    page: dict[str, Any] = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": PAGE}
    while True:  # Each page is retried by itself, so that a long listing gets through.
        listed = request(f"s3://{bucket}/{prefix}", lambda c: c.list_objects_v2(**page), patient)
        items = (item for item in listed.get("Contents", []) if not item["Key"].endswith("/"))
        found += (S3Object(bucket, item["Key"], item["Size"], item["ETag"]) for item in items)
        if not listed.get("IsTruncated"):
            return found
        page["ContinuationToken"] = listed["NextContinuationToken"]


def find(bucket: str, key: str) -> S3Object | None:
    """Return the object at a key, or None if it is missing or access is denied.

    Without the right to list, S3 answers for a missing key as it does for a forbidden one.
    """
    with suppress(FileNotFoundError, DeniedError):
        return S3Location(bucket, key).head()
    return None
