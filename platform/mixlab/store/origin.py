"""The code and the machine that do a piece of work."""

import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from mixlab.files import file_digest, json_digest

_LIBRARIES = ("torch", "numpy", "tokenizers", "triton", "ray")


@cache
def code_version() -> str:
    """The release and a digest of the source, which also tells uncommitted edits apart."""
    package = Path(__file__).parent.parent
    sources = {
        Path(parent, name).relative_to(package).as_posix(): file_digest(Path(parent, name))
        for parent, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    }
    return f"{version('mixlab')}+{json_digest(sources)[:12]}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def origin(**hardware: object) -> dict[str, Any]:
    libraries = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    return {
        "code_version": code_version(),
        "libraries": {"python": platform.python_version(), **libraries},
        "hardware": {"host": platform.node(), "processor": _processor(), **hardware},
    }
