"""Starts Ray's workers and the drivers of studies by forking a process that has done their imports.

A new worker or driver imports for about eight seconds, and a study in the tests then works for
less than one. A fork runs the same program with the arguments, variables, folder and standard
streams of the process that it stands in for, and it is killed when that process ends.
sitecustomize.py is the other end. Studies that start their own services, and
clusters that are given no server here, still start every process from nothing.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module

PRELOADED = {
    "driver": [
        "mixlab.flows.study_flow",
        "mlflow",
        "mlflow.store.tracking.sqlalchemy_store",
        "boto3",
        "psycopg",
        "matplotlib.figure",
        "matplotlib.backends.backend_svg",
    ],
    "worker": [
        "mixlab.cluster.pool",
        "mixlab.steps.attempt",
        "mixlab.steps.evals.score",
        "mixlab.train.loop",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "ray.train.torch",
        "boto3",
        "pandas",
        "pyarrow.parquet",
    ],
}


def _accept(listener):
    """Return a connection in a fork for each client. The server ends when its input closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener], [], [])[0]:
        client = listener.accept()[0]
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def _supervise(client, child):
    """Send the child's exit status to the client, or kill the child if the client ends first."""

    def kill_after_client():
        with suppress(OSError):
            client.recv(1)
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=kill_after_client, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(OSError):
        client.sendall(b"%d" % (status if status >= 0 else 128 - status))
    os._exit(0)


def _run_for(client):
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as request:
        sys.argv, environment, folder, sys.path[:] = json.loads(request.readline())
    if child := os.fork():
        for stream in streams:
            os.close(stream)
        _supervise(client, child)
    client.close()
    os.setpgid(0, 0)  # Ray kills the process group of a worker that has ended.
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment.items() - os.environ.items())
    os.chdir(folder)
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _serve(program, address):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(64)
    print(flush=True)  # Clients may connect now, and wait in line until the imports are done.
    for module in PRELOADED[program]:
        import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that holds these objects.
    _run_for(_accept(listener))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
