"""Send one request to S3, with the right client, credentials, time limit, retries and errors.

boto3 finds the endpoint, region and credentials in the AWS_ variables, its files or a role. The
time limit applies to silence, so a slow transfer continues as long as it makes progress.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.request import getproxies

from mixlab.environment import is_loopback
from mixlab.errors import MixlabError, ThrottledError, UnavailableError
from mixlab.retry import announce, retry_briefly, with_retries
from mixlab.storage.memo import file_stamp

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
Purpose = Literal["read", "write", "transfer"]
"""What a request does. A transfer is an upload or a copy of any size."""
_Access = Literal["signed", "anonymous", "paying"]

CONNECTIONS = 32
FIRST_SECONDS: dict[Purpose, float] = {"read": 4, "write": 60, "transfer": 60}
"""How long the first try waits for a byte. Each later try waits twice as long."""
_LAST_SECONDS = 60
_SAME_OUTAGE_SECONDS = 10
_STILL_SILENT_SECONDS = 2
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_CONNECTING = threading.Lock()  # boto3's clients are thread-safe, but making one is not.
_seconds: ContextVar[float] = ContextVar("seconds", default=_LAST_SECONDS)
_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on every machine"
_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch")
_RIGHTS = {
    "ListObjectsV2": "s3:ListBucket for this prefix",
    **dict.fromkeys(("GetObject", "HeadObject"), "s3:GetObject"),
    "DeleteObject": "s3:DeleteObject",
}


class DeniedError(MixlabError):
    """S3 denied access."""


class CredentialsError(DeniedError):
    """The credentials are missing or have expired."""


class S3TimeoutError(UnavailableError):
    """S3 did not answer within the time limit."""

    @classmethod
    def at(cls, address: str) -> "S3TimeoutError":
        return cls(_no_answer(address, "it timed out"))


def _limit_silence(context: dict[str, Any], **_: Any) -> None:
    context["read_timeout"] = _seconds.get()


def _pay(request: Any, **_: Any) -> None:
    request.headers["x-amz-request-payer"] = "requester"


class _Endpoint:
    """The clients for one state of the AWS settings, and what their requests have learned."""

    def __init__(self) -> None:
        self.access: dict[str, _Access] = {}
        """The kind of access with which each bucket was last read."""
        self.outage: tuple[float, float, UnavailableError] | None = None
        """When the current outage began, when it was last seen, and its error."""
        self._clients: dict[tuple[_Access, bool], S3Client] = {}

    def _new_client(self, access: _Access, for_transfers: bool) -> "S3Client":
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        config = Config(
            signature_version=UNSIGNED if access == "anonymous" else None,
            # A transfer retries each part. Other requests are retried whole, with their bodies.
            retries={"mode": "standard", "total_max_attempts": 3 if for_transfers else 1},
            connect_timeout=30 if for_transfers else 5,  # It also limits sending a block.
            read_timeout=_LAST_SECONDS,
            max_pool_connections=CONNECTIONS,
            # We check SHA-256 ourselves, and several stores refuse the newer checksum headers.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        client = (session := boto3.Session()).client("s3", config=config)
        if getproxies() and is_loopback(client.meta.endpoint_url):
            client = session.client("s3", config=config.merge(Config(proxies={})))
        client.meta.events.register("before-call.s3", _limit_silence)
        if access == "paying":
            client.meta.events.register("before-sign.s3", _pay)
        return client

    def call(
        self, address: str, call: "Callable[[S3Client], T]", access: _Access, purpose: Purpose
    ) -> T:
        key = (access, purpose == "transfer")

        def once() -> T:
            with translate_errors(address):
                with _CONNECTING:
                    if (client := self._clients.get(key)) is None:
                        client = self._clients[key] = self._new_client(*key)
                return call(client)

        is_new = key not in self._clients
        try:
            return once()
        except CredentialsError:  # A new client asks the role or the credential process again.
            if is_new:
                raise
            self._clients.pop(key, None)
        return once()

    def read(self, address: str, call: "Callable[[S3Client], T]") -> T:
        """Try signed, anonymous and requester-pays access, since a 403 does not say which works."""
        bucket = address.removeprefix("s3://").partition("/")[0]
        refusals: dict[_Access, DeniedError] = {}
        ways: list[_Access] = [self.access.get(bucket, "signed"), "signed", "anonymous", "paying"]
        for access in dict.fromkeys(ways):
            if access == "paying" and isinstance(refusals.get("signed"), CredentialsError):
                continue
            try:
                found = self.call(address, call, access, "read")
            except DeniedError as error:
                refusals[access] = error
                continue
            if access == "paying" and self.access.get(bucket) != access:
                announce(f"s3://{bucket} is a requester-pays bucket. AWS bills you for reading it.")
            self.access[bucket] = access
            return found
        raise refusals["signed"]


@lru_cache(maxsize=1)
def _endpoint_for(settings: str) -> _Endpoint:
    return _Endpoint()


def _current() -> _Endpoint:
    """Return the endpoint, which is new whenever a variable or a file of AWS has changed.

    boto3 reads those only once, and renewing temporary keys rewrites the files.
    """
    settings: list[object] = [(n, os.environ[n]) for n in os.environ if n.startswith("AWS_")]
    for name, default in _FILES.items():
        with suppress(OSError, RuntimeError):
            settings.append(file_stamp(Path(os.environ.get(name, default)).expanduser()))
    with _CONNECTING:
        return _endpoint_for(repr(settings))


def request(
    address: str, call: "Callable[[S3Client], T]", patient: bool = False, purpose: Purpose = "read"
) -> T:
    """Run `call` with a client, retrying briefly or, if `patient`, throughout an outage.

    A missing key raises FileNotFoundError, and a failed condition raises FileExistsError.
    """
    seconds = FIRST_SECONDS[purpose]

    def once() -> T:
        nonlocal seconds
        _seconds.set(seconds)
        try:
            if purpose == "read":
                return _current().read(address, call)
            return _current().call(address, call, "signed", purpose)
        except S3TimeoutError:
            seconds = min(2 * seconds, _LAST_SECONDS)
            raise

    def timing_outage() -> T:
        endpoint, began = _current(), time.monotonic()
        first, last, before = endpoint.outage or (began, began, None)
        is_silent = isinstance(before, S3TimeoutError) and began - last < _STILL_SILENT_SECONDS
        if is_silent and not patient:
            raise S3TimeoutError.at(address)  # A plan must not wait again for each source.
        endpoint.outage = None
        try:
            return retry_briefly(once)
        except UnavailableError as error:
            first = first if began - last < _SAME_OUTAGE_SECONDS else began
            endpoint.outage = first, (now := time.monotonic()), error
            error.seconds_away = now - first
            raise

    return with_retries(timing_outage)() if patient else timing_outage()


def _no_answer(address: str, cause: str) -> str:
    return f"S3 does not answer for {address} ({cause}). Check that it is up, and AWS_ENDPOINT_URL."


@contextmanager
def translate_errors(address: str) -> Iterator[None]:
    """Raise boto3's errors as errors that name the address and a remedy."""
    from boto3.exceptions import RetriesExceededError
    from botocore import exceptions as boto

    lost = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
    try:
        yield
    except (boto.ReadTimeoutError, boto.ConnectTimeoutError):
        raise S3TimeoutError.at(address) from None
    except (*lost, RetriesExceededError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise MixlabError(
                f"The certificate of S3 is not trusted, for {address}. Set AWS_CA_BUNDLE to its "
                "authority's, or correct AWS_ENDPOINT_URL."
            ) from None
        raise UnavailableError(_no_answer(address, type(error).__name__)) from None
    except boto.NoCredentialsError:
        raise CredentialsError(f"There are no credentials for {address}. {_KEYS}.") from None
    except boto.BotoCoreError as error:
        raise MixlabError(f"{address} cannot be used: {error}. Check the AWS_ variables.") from None
    except boto.ClientError as error:
        raise _refusal(address, error.operation_name, error.response) from None


def _refusal(address: str, operation: str, response: Any) -> Exception:
    code = response.get("Error", {}).get("Code", "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    if code == "NoSuchBucket":
        return MixlabError(f"The bucket of {address} does not exist. Create it, or name another.")
    if status == 404 and code != "NoSuchUpload":
        return FileNotFoundError(2, "No such object", address)
    if status in (412, 416):
        return FileExistsError(17, "The object is not as it was", address)
    if code == "InvalidObjectState":
        return MixlabError(
            f"{address} is archived, in a storage class such as Glacier. Restore it "
            "(`aws s3api restore-object`), and run again when that has finished."
        )
    if code == "RequestTimeTooSkewed":
        return MixlabError(f"S3 refused {address} because this machine's clock is wrong. Set it.")
    # The answer to HEAD has no body, so an expired token gives it a bare 400.
    if code in _EXPIRED or (operation, status) == ("HeadObject", 400):
        return CredentialsError(
            f"S3 refused access to {address} ({code}): the credentials have expired or are not "
            "valid. Renew them on every machine."
        )
    if status in (401, 403):
        policy = f"Let the credentials' policy allow {_RIGHTS.get(operation, 's3:PutObject')}"
        remedy = _KEYS if code in _WRONG_KEYS else f"{policy}, or use other credentials"
        return DeniedError(f"S3 refused access to {address} ({code}). {remedy}.")
    if status == 501:
        return NotImplementedError(code)
    if status == 507:
        return MixlabError(f"The store behind {address} is full. Make room, and run again.")
    if status in (429, 503):
        return ThrottledError(
            f"S3 is throttling requests or is overloaded, for {address} ({code}). Try again "
            "later, or with fewer workers."
        )
    if status == 500:  # Some stores say no more when their disks are full.
        return UnavailableError(f"S3 failed for {address} ({code}). Check that it has room.")
    if status > 500 or status in (404, 408, 409) or code == "RequestTimeout":
        return UnavailableError(_no_answer(address, code))
    return MixlabError(f"S3 refused a request for {address} ({code}).")
