"""A Prefect server of our own: on SQLite, on loopback, and behind a password."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection

from mixlab.environment import home, opening_database
from mixlab.errors import MixlabError

START_SECONDS = 300
# These serve schedules and automations, which a server that lives for one study does not have.
_IDLE = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "TRIGGERS")


@contextmanager
def starting_prefect() -> Iterator[None]:
    """Starts a server unless PREFECT_API_URL names one, and waits for it as the block ends.

    Enter it before importing Prefect, and under a guard, which is what stops the server.
    """
    if os.environ.get("PREFECT_API_URL"):
        yield
        return
    folder = home() / "prefect"
    with opening_database(folder), socket.create_server(("127.0.0.1", 0)) as listener:
        port, password = listener.getsockname()[1], f"mixlab:{secrets.token_hex(16)}"
        os.environ |= {
            "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
            "PREFECT_API_AUTH_STRING": password,
        }
        settings = {
            "PREFECT_HOME": str(folder),
            "PREFECT_SERVER_API_AUTH_STRING": password,
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port}",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            # Prefect rounds this down to whole seconds, and at 0 it spins on a core.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_UI_ENABLED": "false",
            **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE},
        }
        uvicorn = ["uvicorn", "--factory", "prefect.server.api.server:create_app"]
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", *uvicorn, f"--fd={listener.fileno()}", "--no-access-log"],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
        listener.close()
        yield
        _wait(server, port)


def _wait(server: "subprocess.Popen[bytes]", port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        try:
            connection.request("GET", "/api/health")
            if connection.getresponse().status == 200:
                return
        except OSError:
            pass
        finally:
            connection.close()
        time.sleep(0.2)
    raise MixlabError("The local Prefect server did not start.")
