"""Runs the real `mixlab` command, and watches what it starts."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def start(*arguments, home=None, services=None, **options):
    environment = (services or {}) | {"MIXLAB_HOME": str(home or os.environ["MIXLAB_HOME"])}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "mixlab", *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def command(*arguments, status=0, **options):
    """Returns standard output and standard error."""
    process = start(*arguments, **options)
    output, errors = process.communicate()
    assert process.returncode == status, output + errors
    assert "Traceback" not in errors
    return output, errors


def as_json(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options)[0])


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def checkpoints_in(home):
    return sorted((home / "artifacts" / "checkpoints").glob("*/*/step-*"))


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def listening(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            connections = process.net_connections()
            addresses |= {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}
    return addresses
