"""Keeps passwords and tokens out of messages, logs and lineage."""

import logging
import os
import re
import traceback
from typing import Any
from urllib.parse import unquote

from mixlab.errors import MixlabError

_SECRET_NAME = re.compile(r"(AWS|HF|MIXLAB|MLFLOW|PG|PREFECT|RAY).*(PASSWORD|TOKEN|_KEY|_STRING)")
_IN_ADDRESS = re.compile(r"(://[^\s:/@]{0,200}:)([^\s/]{1,200})(@)|(password=)([^\s&]+)")
MIN_SECRET = 8  # shorter ones are hidden within addresses only, or they would eat ordinary words


def redact(text: str) -> str:
    secrets = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name):
            secrets.add(value)
        elif name.endswith(("_URL", "_URI")) and (match := _IN_ADDRESS.search(value)):
            secrets |= {password := match[2] or match[5], unquote(password)}
    text = _IN_ADDRESS.sub(lambda m: f"{m[1]}***@" if m[1] else f"{m[4]}***", text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET:
            text = text.replace(secret, "***")
    return text


def without_credentials(url: str) -> str:
    """An address that can be shown as a link."""
    return re.sub(r"://[^/]*@", "://", url).rstrip("/")


def describe(error: BaseException) -> str:
    """One line about any failure, fit to be stored."""
    if isinstance(error, MixlabError):
        return redact(str(error))
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1 if "Traceback" in str(error) else 0].replace("\0", "")
    return redact(f"{type(error).__name__}: {line}")


def redact_logs() -> None:
    """From now on, for every logger in this process. Libraries quote addresses in their errors."""
    make = logging.getLogRecordFactory()

    def redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        plain = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            plain += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
        if (safe := redact(plain)) != plain:
            record.msg, record.args, record.exc_info = safe, (), None
        return record

    logging.setLogRecordFactory(redacted)
