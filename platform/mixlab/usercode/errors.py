"""Turn an exception in a researcher's code into a sentence that names the file and the line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mixlab.errors import InputError, MixlabError

PACKAGE = "mixlab_code_"
"""Each snapshot is imported as a package that is named by this prefix and its digest."""
STUDY, ABSOLUTE = "__study__", "__absolute__"
"""In a snapshot, these folders stand for the study's folder or one above it, and for `/`."""


class CodeError(InputError):
    """The researcher's own code is wrong."""


class UntrustedCodeError(InputError):
    """Code would have to run that nobody has allowed to run."""


def code_error(error: BaseException) -> CodeError | None:
    """Return the error with the researcher's innermost line, or None if it passed through none."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in seen and not isinstance(cause, MixlabError):
        seen.append(cause)
        frames = traceback.walk_tb(cause.__traceback__)
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        if modules and modules[-1].startswith("torch.distributed.distributed_c10d"):
            return None  # Another worker was lost, so the step must be tried again.
        places = zip(modules, traceback.extract_tb(cause.__traceback__), strict=False)
        if own := [(module, place) for module, place in places if module.startswith(PACKAGE)]:
            return CodeError(_describe(cause, *own[-1]))
        cause = cause.__cause__
    return None


def shown_name(name: str) -> str:
    """Return a file's name in a snapshot without the folders that only the snapshot has."""
    return name.replace(f"{STUDY}/", "").removeprefix(ABSOLUTE)


def _digest_of(module: str) -> str:
    return module.removeprefix(PACKAGE).partition(".")[0]


def place_in_code(module: str, file: str, line: int | None, function: str) -> str:
    name = shown_name(file.rpartition(f"/{_digest_of(module)}/")[2])
    return f"{name}, line {line}" + f", in {function}" * (function != "<module>")


def _describe(error: BaseException, module: str, place: traceback.FrameSummary) -> str:
    snapshot = "".join(place.filename.rpartition(f"/{_digest_of(module)}/")[:2])
    where = place_in_code(module, place.filename, place.lineno, place.name)
    said = next(iter(str(error).strip().splitlines()), "").replace(snapshot, "").rstrip(".")
    message = f"{where}: {type(error).__name__}{': ' * bool(said)}{shown_name(said)}."
    if isinstance(error, FileNotFoundError) or "No such file" in said:
        message += " List every data file in `files`, and read it by the path that you list."
    return f"{message} The line is `{place.line}`." if place.line else message


@contextmanager
def locate_errors() -> Iterator[None]:
    """Raise CodeError for any exception in the block that passed through a researcher's code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if located := code_error(error):
            raise located from error
        raise
