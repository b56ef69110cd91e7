"""Call a researcher's code with its snapshot as the working directory.

Every library, also a native one, then finds a declared file by its relative path, and finds no
other. All threads of a process share the working directory, so snapshots take turns.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from mixlab.usercode.errors import CodeError


@dataclass(eq=False, slots=True)
class CodeCall:
    """One call into a researcher's code, as a context manager."""

    folder: str
    given: tuple[object, ...] = ()
    """The call's arguments. The code may read the files among them."""
    refusal: CodeError | None = None
    """A refused read. It is raised again at the end, since the code may have caught it."""
    thread: int = 0
    outside: str = ""
    """The working directory from before the process's first running call."""

    def _may_start(self) -> bool:
        is_nested = any(call.thread == self.thread for call in RUNNING)
        return is_nested or all(call.folder == self.folder for call in RUNNING)

    def __enter__(self) -> None:
        self.thread = threading.get_ident()
        with _TURN:
            if RUNNING:
                _TURN.wait_for(self._may_start)
            self.outside = RUNNING[0].outside if RUNNING else os.getcwd()  # noqa: PTH109
            os.chdir(self.folder)
            RUNNING.append(self)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with _TURN:
            RUNNING.remove(self)
            _TURN.notify_all()
            os.chdir(RUNNING[-1].folder if RUNNING else self.outside)
        if self.refusal and self.refusal is not error and isinstance(error, Exception | None):
            raise self.refusal


RUNNING: list[CodeCall] = []
_TURN = threading.Condition()


def _items(folder: str, given: tuple[object, ...], made: Generator[Any, Any, Any]) -> Iterator[Any]:
    while True:
        with CodeCall(folder, given):
            try:
                item = next(made)
            except StopIteration:
                return
        yield item


def in_folder(
    folder: str, function: Callable[..., Any], earlier: tuple[object, ...] = ()
) -> Callable[..., Any]:
    """Make a function run in the folder, and also any function or generator that it returns."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with CodeCall(folder, given := (*earlier, *args, *kwargs.values())):
            result = function(*args, **kwargs)
        if isinstance(result, GeneratorType):
            return _items(folder, given, result)
        is_function = isinstance(result, FunctionType | MethodType | partial)
        return in_folder(folder, result, given) if is_function else result

    return call
