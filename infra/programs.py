"""Find the programs that the local services and the tests need, and install missing ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TOOLS = Path(sys.prefix) / "tools"


class Package(NamedTuple):
    conda: str | None
    debian: str | None
    brew: str


_PACKAGES = {
    "postgres": Package("postgresql", "postgresql", "postgresql"),
    "weed": Package("seaweedfs", None, "seaweedfs"),
    "bwrap": Package("bubblewrap", "bubblewrap", "bubblewrap"),
    "chromium": Package(None, "chromium", "chromium"),
}
_OTHER_NAMES = {"chromium": ("chromium-browser", "google-chrome")}


def is_root() -> bool:
    return os.geteuid() == 0


def _found(name: str) -> Path | None:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ.get("PATH", ""), *map(str, [*debian, TOOLS / name / "bin"])]
    for each in (name, *_OTHER_NAMES.get(name, ())):
        if path := shutil.which(each, path=os.pathsep.join(folders)):
            return Path(path).resolve() if name == "postgres" else Path(path)
    return None


def _install(name: str) -> None:
    package, commands = _PACKAGES[name], []
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if package.conda and conda:
        into = ["--prefix", str(TOOLS / name), "--override-channels", "--channel", "conda-forge"]
        commands = [[conda, "create", "--quiet", "--yes", *into, package.conda]]
    elif package.debian and is_root() and shutil.which("apt-get"):
        commands = [
            ["apt-get", "update", "-qq"],
            ["apt-get", "install", "-qq", "-y", package.debian],
        ]
    for command in commands:
        print(f"Installing {name}: {' '.join(command)}", file=sys.stderr)
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


def program(name: str) -> Path:
    """Return the path of a program, and try to install it first if it is missing."""
    if (path := _found(name)) is None:
        _install(name)
        path = _found(name)
    if path is None:
        conda, debian, brew = _PACKAGES[name]
        ways = [
            *([f"sudo apt-get install {debian}"] if debian else []),
            *([f"micromamba create -p {TOOLS / name} -c conda-forge {conda}"] if conda else []),
            f"brew install {brew}",
        ]
        raise SystemExit(f"`{name}` is missing. Install it with one of:\n  " + "\n  ".join(ways))
    return path
