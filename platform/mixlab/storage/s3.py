"""Requests to S3 or a store like it, with failures put into words.

The endpoint, region and credentials are boto3's own: the AWS_ variables, its files, or a role.
"""

import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mixlab.errors import InputError, MixlabError, UnavailableError
from mixlab.patience import patiently
from mixlab.storage.memo import remote_digest

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
PAGE = 1000
_CONNECTIONS = 32
_READING = threading.BoundedSemaphore(_CONNECTIONS)
_ADDRESS = re.compile(r"s3://([\w.-]+)(?:/(.*))?", re.ASCII)
_CONNECTING = threading.Lock()  # boto3's clients are thread-safe, but making one is not
_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on every machine"


def split(address: str) -> tuple[str, str]:
    """The bucket and the key."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError(
            "an S3 address is s3://BUCKET/KEY, with credentials in the environment. Correct it."
        )
    return match[1], match[2] or ""


@cache
def _client(_settings: tuple[tuple[str, str], ...]) -> "S3Client":
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "max_attempts": 2},
        connect_timeout=5,
        read_timeout=60,
        max_pool_connections=_CONNECTIONS,
        # We check SHA-256 ourselves, and several stores refuse the newer checksum headers.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)


def request(address: str, call: "Callable[[S3Client], T]", *, patient: bool = False) -> T:
    """Raises FileNotFoundError for a missing key, and FileExistsError for a failed condition."""

    def once() -> T:
        settings = sorted((name, os.environ[name]) for name in os.environ if name[:4] == "AWS_")
        with _explained(address):
            with _CONNECTING:
                client = _client(tuple(settings))
            return call(client)

    return patiently(once)() if patient else once()


@contextmanager
def _explained(address: str) -> Iterator[None]:
    from boto3.exceptions import RetriesExceededError
    from botocore import exceptions as boto

    lost = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
    try:
        yield
    except (*lost, RetriesExceededError) as error:
        raise UnavailableError(
            f"S3 does not answer for {address} ({type(error).__name__}). "
            "Check that it is up, and AWS_ENDPOINT_URL."
        ) from None
    except boto.NoCredentialsError:
        raise MixlabError(f"There are no credentials for {address}. {_KEYS}.") from None
    except boto.BotoCoreError as error:
        raise MixlabError(f"{address} cannot be used: {error}. Check the AWS_ variables.") from None
    except boto.ClientError as error:
        raise _refusal(address, error.response) from None


def _refusal(address: str, response: Any) -> Exception:
    code = response.get("Error", {}).get("Code", "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    if code == "NoSuchBucket":
        return MixlabError(f"The bucket of {address} does not exist. Create it, or name another.")
    if status == 404 and code != "NoSuchUpload":
        return FileNotFoundError(2, "No such object", address)
    if status in (412, 416):
        return FileExistsError(17, "The object is not as it was", address)
    if status in (401, 403):
        return MixlabError(
            f"S3 refused access to {address} ({code}). {_KEYS}, or widen its policy."
        )
    if status == 501:
        return NotImplementedError(code)
    if status == 507:
        return MixlabError(f"The store behind {address} is full. Make room, and run again.")
    if status >= 500 or status in (404, 408, 409, 429):
        return UnavailableError(f"S3 failed for {address} ({code}). Check that it has room.")
    return MixlabError(f"S3 refused a request for {address} ({code}).")


class Object(NamedTuple):
    """One version of an object, to be read as a file is."""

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
        return io.BufferedReader(_Stream(self), 1 << 20)

    def digest(self) -> str:
        """Its SHA-256, read again only if its ETag or size has changed."""
        return remote_digest(ascii(tuple(self)), self.open)


@dataclass(frozen=True)
class Location:
    """A key, or a prefix of keys, whatever is stored there now."""

    bucket: str
    key: str
    patient: bool = False

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "Location":
        return Location(self.bucket, f"{self.key}/{name}", self.patient)

    def _request(self, call: "Callable[[S3Client], T]") -> T:
        return request(str(self), call, patient=self.patient)

    def head(self) -> Object:
        found = self._request(lambda client: client.head_object(Bucket=self.bucket, Key=self.key))
        return Object(self.bucket, self.key, found["ContentLength"], found["ETag"])

    def read(self, start: int, end: int, etag: str | None = None) -> bytes:
        """Raises FileExistsError if the object has another ETag, or ends before `end`."""
        asked: Any = {"Range": f"bytes={start}-{end - 1}"} | ({"IfMatch": etag} if etag else {})

        def get(client: "S3Client") -> bytes:
            with _READING:
                return client.get_object(Bucket=self.bucket, Key=self.key, **asked)["Body"].read()

        if len(data := self._request(get)) != end - start:
            raise FileExistsError(17, "The object is not as it was", str(self))
        return data

    def write(self, data: bytes) -> None:
        self._request(lambda client: client.put_object(Bucket=self.bucket, Key=self.key, Body=data))


def objects(bucket: str, prefix: str, *, patient: bool = False) -> list[Object]:
    """All whose keys start with the prefix, without the markers that consoles make for folders."""

    def pages(client: "S3Client") -> list[Object]:
        paged = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=prefix, PaginationConfig={"PageSize": PAGE}
        )
        return [
            Object(bucket, item["Key"], item["Size"], item["ETag"])
            for page in paged
            for item in page.get("Contents", [])
            if not item["Key"].endswith("/")
        ]

    return request(f"s3://{bucket}/{prefix}", pages, patient=patient)


class _Stream(io.RawIOBase):
    """One request streams to the end. After a seek or a lost connection, another takes over."""

    def __init__(self, source: Object) -> None:
        self.source, self.position = source, 0
        self._body: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self.position, self.source.size)[whence]
        if target != self.position:
            self._hang_up()
        self.position = target
        return target

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.source.size:
            return 0
        data = request(str(self.source), lambda client: self._take(client, buffer), patient=True)
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _take(self, client: "S3Client", buffer: Any) -> bytes:
        bucket, key, _, etag = self.source
        try:
            if self._body is None:
                rest = f"bytes={self.position}-"
                answer = client.get_object(Bucket=bucket, Key=key, IfMatch=etag, Range=rest)
                self._body = answer["Body"]
            return bytes(self._body.read(len(buffer)))
        except Exception:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if self._body is not None:
            self._body.close()
        self._body = None

    def close(self) -> None:
        self._hang_up()
        super().close()
