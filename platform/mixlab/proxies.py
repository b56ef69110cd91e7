"""Extends NO_PROXY, so that calls to this machine's own services bypass an HTTP proxy.

httpx, requests, boto3 and websockets all send even a call to 127.0.0.1 to the proxy, password
included, unless NO_PROXY names that host.
"""

import ipaddress
import os
from urllib.parse import urlsplit


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def proxy_exceptions(*hosts: str) -> dict[str, str]:
    """Return the variables that add loopback and these hosts to the user's own exceptions."""
    names = (name.lower() for name, value in os.environ.items() if value)
    if not any(name.endswith("_proxy") and not name.startswith("no_") for name in names):
        return {}

    def extend(listed: str) -> str:
        entries = [entry.strip() for entry in listed.split(",") if entry.strip()]
        if entries == ["*"]:  # A star means every host only when it stands alone.
            return "*"
        return ",".join(dict.fromkeys([*entries, "127.0.0.1", "localhost", "::1", *hosts]))

    # Where both spellings are set, libraries prefer the one in lower case.
    usual = extend(os.environ.get("no_proxy") or os.environ.get("NO_PROXY", ""))
    found = {"no_proxy": usual, "NO_PROXY": usual}
    if "no_grpc_proxy" in os.environ:
        found["no_grpc_proxy"] = extend(os.environ["no_grpc_proxy"])  # noqa: SIM112
    return found
