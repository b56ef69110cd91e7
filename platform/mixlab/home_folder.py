"""Keeps MIXLAB_HOME private to its user, since it holds copies of the users' texts."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from mixlab.errors import MixlabError
from mixlab.variables import variables

_FOLDERS = ("artifacts", "cache", "locks", "logs", "mlflow", "prefect", "reports")
_DATABASE = "lineage.db"
# Every name that mixlab puts in a home starts with one of these.
_OWN_NAMES = (*_FOLDERS, _DATABASE, "api-", "infra", "ui-password")


class HomeError(MixlabError):
    """The home cannot be made or written, which is no fault of a study or of its sources."""


def home_path() -> Path:
    """Return the path of the home folder, whether or not it exists."""
    return Path(variables().home).expanduser().absolute()


def make_private(home: Path) -> None:
    """Create the home for its owner alone. In a folder with other uses, restrict only our files."""
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        found = home.stat()
    except OSError as error:
        raise _unwritable(home, error.errno) from error
    if not found.st_mode & 0o077:
        return
    with suppress(OSError):  # A home that is only read may be read-only, or another user's.
        names = (path.name for path in home.iterdir())
        ours = home.name == ".mixlab" or all(name.startswith(_OWN_NAMES) for name in names)
        if ours and found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX:
            restrict_to_owner(home)
            return
    for name in _FOLDERS:
        with suppress(OSError):
            (home / name).mkdir(0o700, exist_ok=True)
            restrict_to_owner(home / name)
    with suppress(OSError):
        if not (home / _DATABASE).exists() and not variables().database_url:
            (home / _DATABASE).touch(0o600)
        restrict_to_owner(home / _DATABASE)


def restrict_to_owner(path: Path) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
        path.chmod(mode & 0o700)


def require_writable(home: Path) -> None:
    for path in (home, *(home / name for name in (*_FOLDERS, _DATABASE))):
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            read_only = os.statvfs(path).f_flag & os.ST_RDONLY
            raise _unwritable(path, errno.EROFS if read_only else errno.EACCES)


def _unwritable(path: Path, code: int | None) -> HomeError:
    cause, remedy = os.strerror(code or errno.EIO), "Give your user the right to write there"
    if code == errno.EROFS:
        remedy = "Mount it for writing"
    elif code in (errno.EEXIST, errno.ENOTDIR):
        cause, remedy = "A file or a broken link is in the way", "Move that away"
    elif code in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Make room"
    return HomeError(
        f"MIXLAB_HOME cannot be written: {path}: {cause}. "
        f"{remedy}, or set MIXLAB_HOME to a folder that you can write."
    )
