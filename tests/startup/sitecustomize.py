"""Shortens the imports of each Python process that the tests start. Python runs it by its name.

If fork_server.py has a server for this program, the program runs in a fork of that server.
The process that was started then only waits, and ends with the fork's exit status.
"""

import gc
import os
import sys

SERVERS = "TESTS_FORK_SERVERS"
DRIVER = "mixlab.flows.driver"

# The collector's passes over new modules take a fifth of the time that importing torch takes.
gc.set_threshold(50_000)


def address_of(program, environment):
    """Return the server's socket. Its name stands for the settings that are read on import."""
    from zlib import crc32

    prefixes = ("PREFECT_", "RAY_") if program == "driver" else "RAY_AUTH_"
    names = {name for name in environment if name.startswith(prefixes)} - {"RAY_ADDRESS"}
    settings = sorted((name, environment[name]) for name in names)
    return f"{environment[SERVERS]}/{program}-{crc32(repr(settings).encode())}"


def _run_in_fork(program, arguments):
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(address_of(program, os.environ))
        except OSError:  # No server has these settings, so the program starts as usual.
            return
        socket.send_fds(server, [b" "], [0, 1, 2])
        request = [arguments, dict(os.environ), os.path.realpath("."), sys.path]
        server.sendall(json.dumps(request).encode() + b"\n")
        os._exit(int(server.recv(16) or 1))


if SERVERS in os.environ:
    if sys.orig_argv[1:4] == ["-P", "-m", DRIVER]:
        _run_in_fork("driver", [DRIVER, *sys.orig_argv[4:]])
    elif sys.argv[0].endswith(("/workers/setup_worker.py", "/workers/default_worker.py")):
        _run_in_fork("worker", sys.argv)
