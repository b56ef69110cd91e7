"""Translate the Hub's errors into mixlab's, telling temporary outages from lasting failures."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mixlab.errors import InputError, MixlabError, UnavailableError, root_cause
from mixlab.storage.retries import ThrottledError

_OR_FOLDER = "or download it and name its folder."


class OfflineError(MixlabError):
    """HF_HUB_OFFLINE is set, and the Hub's cache does not have the file."""


@contextmanager
def translate_errors(address: str) -> Iterator[None]:
    """Raise the Hub library's errors as mixlab errors that name the address and a remedy."""
    try:
        yield
    except MixlabError:
        raise
    except Exception as error:
        if (known := _translate(address, error)) is None:
            raise
        raise known from None


def no_answer(address: str, cause: str) -> UnavailableError:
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
        return no_answer(address, name)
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
    return no_answer(address, name) if isinstance(error, OSError) else None


def _refusal(address: str, error: Any) -> MixlabError:
    from huggingface_hub import errors

    status = error.response.status_code
    missing = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
    if not isinstance(error, errors.GatedRepoError) and (
        isinstance(error, missing) or status == 404
    ):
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
