import errno

import psycopg

from mixlab.errors import DiskFullError, InputError, hint, root_cause


def test_a_hint_among_thousands_of_names_is_short():
    names = [f"arm{number:05}" for number in range(5000)]
    assert hint("arm04321x", names) == "Did you mean 'arm04321'?"
    assert hint("???", names).endswith("arm00099 and 4,900 more.")


def test_a_full_disk_is_found_behind_other_errors_and_only_on_this_machine():
    blamed = InputError("The source cannot be read.")
    assert root_cause(blamed) is blamed
    blamed.__context__ = OSError(errno.ENOSPC, "No space left on device", "/home/cache")
    assert isinstance(root_cause(blamed), DiskFullError)
    assert "/home/cache" in str(root_cause(blamed))
    assert isinstance(root_cause(RuntimeError("I/O: No space left on device")), DiskFullError)
    remote = psycopg.OperationalError("No space left on device")
    assert root_cause(remote) is remote
