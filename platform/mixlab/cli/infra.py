"""The command `mixlab infra`, which writes the deployment files and a wheel for their image."""

import base64
import hashlib
import io
import os
import zipfile
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Annotated

import typer

from mixlab.cli.options import Json, show
from mixlab.cli.views import say
from mixlab.errors import InputError

app = typer.Typer()

_PACKAGE = Path(__file__).parents[1]
_INFRA = _PACKAGE / "_infra"
_TEXTS = ("Dockerfile", "compose.yaml", "constraints.txt", "kuberay.yaml", "slurm.sbatch")


def _package_files() -> Iterator[Path]:
    """Yield the package's files, without the secrets and data that a checkout's `_infra` holds."""
    for parent, folders, names in os.walk(_PACKAGE, followlinks=True):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        if Path(parent) == _INFRA:
            folders.clear()
            names = [name for name in names if name in _TEXTS or name.endswith((".py", "ignore"))]
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _wheel() -> tuple[str, bytes]:
    """Return the name and the bytes of a wheel of the code that is running.

    Every node must run exactly this code, which may be in no registry or checkout.
    """
    installed = distribution("mixlab")
    stem = f"mixlab-{installed.version}"
    files = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in _package_files()
    }
    metadata = {
        "METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO"),
        "entry_points.txt": installed.read_text("entry_points.txt"),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in metadata.items() if text}
    buffer, record = io.BytesIO(), f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():  # A ZipInfo has a fixed date, so the bytes repeat.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _deployment_files() -> dict[str, bytes]:
    """Return the files by name, changed so that the image is built from their own folder."""
    wheel, data = _wheel()
    changes = {
        "infra/": "",
        "context: ..": "context: .",
        "ARG PACKAGE=/opt/mixlab": f"ARG PACKAGE=/opt/mixlab/{wheel}",
    }
    files = {"Dockerfile.dockerignore": f"*\n!constraints.txt\n!{wheel}\n".encode(), wheel: data}
    for name in _TEXTS:
        text = (_INFRA / name).read_text(encoding="utf-8")
        for old, new in changes.items():
            text = text.replace(old, new)
        files[name] = text.encode()
    return dict(sorted(files.items()))


@app.command()
def infra(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder to write them in.")
    ] = Path("infra"),
    as_json: Json = False,
) -> None:
    """Write the files for Docker, Compose, KubeRay and Slurm. None is ever overwritten."""
    files = {folder / name: data for name, data in _deployment_files().items()}
    present = [path for path in files if os.path.lexists(path)]
    try:
        if changed := [path.name for path in present if path.read_bytes() != files[path]]:
            raise InputError(
                f"{folder} already has another {', '.join(changed)}, so nothing was written. "
                "Remove them, or name another folder and compare the two."
            )
        written = [path for path in files if path not in present]
        folder.mkdir(parents=True, exist_ok=True)
        for path in written:
            with path.open("xb") as file:
                file.write(files[path])
    except OSError as error:
        raise InputError(
            f"{error.filename or folder}: {error.strerror}. Name another folder."
        ) from None
    lines = [f"Wrote {path}" if path in written else f"{path} is up to date" for path in files]
    lines.append(f"The first lines of each say how to use it from within {folder}.")
    result = {"files": list(map(str, files)), "written": list(map(str, written))}
    show(result, as_json, lambda: say(*lines))
