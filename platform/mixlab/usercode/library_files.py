"""Tell the files of the system, the interpreter and installed libraries from a researcher's own."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_SYSTEM = ("/proc", "/sys", "/etc", "/bin", "/lib", "/lib64", "/System", "/Library")
_PREFIXES = ("/usr", "/usr/local", "/opt/homebrew", sys.prefix, sys.base_prefix)
_BELOW_PREFIX = ("bin", "etc", "include", "lib", "lib64", "share", "ssl", "cuda", "nltk_data")
_MODEL_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME")
_LIBRARY_VARIABLES = (
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "NLTK_DATA", "TIKTOKEN_CACHE_DIR", "MPLCONFIGDIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR"),
    *("SENTENCE_TRANSFORMERS_HOME", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"),
)


def _real(places: Iterable[str | Path | None]) -> tuple[str, ...]:
    return tuple(os.path.realpath(Path(place).expanduser()) for place in places if place)


def is_within(path: str, places: Iterable[str]) -> bool:
    """Return whether a real path is one of these places, or lies below one."""
    return any(path == place or path.startswith(f"{place}/") for place in places)


@cache
def _installed() -> tuple[str, ...]:
    below = (Path(prefix, name) for prefix in _PREFIXES for name in _BELOW_PREFIX)
    python = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    return _real([*_SYSTEM, *below, *python, Path(__file__).parents[1]])


def is_installed(path: str) -> bool:
    """Return whether a real path belongs to the system, a library, or a cache of public models."""
    is_device = path.startswith("/dev/") and not is_within(path, ["/dev/shm"])
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))
    if is_device or is_package or is_within(path, _installed()):
        return True
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    models = [*map(os.environ.get, _MODEL_CACHES), caches / "huggingface", caches / "torch"]
    return is_within(path, _real(models))


def is_library_state(path: str) -> bool:
    """Return whether a real path lies where libraries keep their settings, caches and downloads."""
    home, scratch = _real(["~", tempfile.gettempdir()])
    starts = (f"{home}/.", f"{home}/nltk_data/", f"{scratch}/torchinductor_", f"{scratch}/data-gym")
    return path.startswith(starts) or is_within(path, _real(map(os.getenv, _LIBRARY_VARIABLES)))
