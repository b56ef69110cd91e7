"""Translate boto3's errors into mixlab's, telling temporary outages from lasting failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mixlab.errors import MixlabError, UnavailableError
from mixlab.storage.retries import ThrottledError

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
