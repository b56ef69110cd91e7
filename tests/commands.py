"""Runs the real `mixlab` command, here or in a process of its own, and watches what it starts."""

import fnmatch
import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from unittest.mock import patch

import psutil
import torch

from mixlab.cli.main import main


def _environment(home, services):
    return (services or {}) | {"MIXLAB_HOME": str(home or os.environ["MIXLAB_HOME"])}


def start(*arguments, home=None, services=None, prefix=(), **options):
    return subprocess.Popen(
        [*prefix, sys.executable, "-P", "-m", "mixlab", *map(str, arguments)],
        env=os.environ | _environment(home, services),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def _call_main(*arguments, home=None, services=None, cwd="."):
    output, errors = io.StringIO(), io.StringIO()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _environment(home, services)))
        stack.enter_context(patch.object(sys, "argv", ["mixlab", *map(str, arguments)]))
        for context in (chdir(cwd), redirect_stdout(output), redirect_stderr(errors)):
            stack.enter_context(context)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        try:
            main()
        except SystemExit as ending:
            return output.getvalue(), errors.getvalue(), ending.code or 0
    raise AssertionError("The command did not exit.")


def command(*arguments, status=0, fresh=False, **options):
    """Returns standard output and standard error. `fresh` starts a Python, which takes seconds."""
    if fresh:
        process = start(*arguments, **options)
        output, errors, found = *process.communicate(), process.returncode
    else:
        output, errors, found = _call_main(*arguments, **options)
    assert found == status, output + errors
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
    return fnmatch.filter(storage.list_files("checkpoints"), "*/step-*/manifest.json")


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
