"""Runs the real `mixlab` command, and watches what it starts."""

import fnmatch
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def start(*arguments, home=None, services=None, prefix=(), **options):
    environment = (services or {}) | {"MIXLAB_HOME": str(home or os.environ["MIXLAB_HOME"])}
    return subprocess.Popen(
        [*prefix, sys.executable, "-P", "-m", "mixlab", *map(str, arguments)],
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


def checkpoints_in(storage):
    """Of trainings. Data steps keep their parts in the same place."""
    return fnmatch.filter(storage.listing("checkpoints"), "*/step-*/manifest.json")


def kill_all(process):
    """As when a machine dies: nothing gets the chance to tidy up."""
    started = psutil.Process(process.pid).children(recursive=True)
    for victim in [*started, process]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.communicate()
    wait_until(lambda: not alive(started))


def driver_of(process):
    below = psutil.Process(process.pid).children(recursive=True)
    (driver,) = (
        p for p in below if p.as_dict(["cmdline"])["cmdline"][3:4] == ["mixlab.flows.driver"]
    )
    return driver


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
