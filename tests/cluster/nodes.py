"""A Ray cluster on loopback, whose nodes are separate `ray start` processes with own homes."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.environment import service_environment
from tests.commands import wait_until

# The setting that keeps Ray on loopback also makes `ray start` take this machine for one that
# cannot have a second node. Only that command's own copy of the setting is changed.
RAY_START = """
import runpy, types
from ray.scripts import scripts

constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
runpy.run_module("mixlab.cluster.node", run_name="__main__")
"""


class Cluster(ExitStack):
    """`settings` names it from the start, although nothing answers until the head is started."""

    def __init__(self, folder):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.guards = folder, {}
        self.environment = service_environment() | {"RAY_ADDRESS": f"127.0.0.1:{self.port}"}
        self.settings = {k: v for k, v in self.environment.items() if k.startswith("RAY_")}

    def home(self, name):
        return self.folder / f"{name}-home"

    def start(self, name, cpus, gpus=0, *, managed=False):
        """The node `head` comes first. GPUs are faked. `managed` labels it as KubeRay does."""
        scratch, log = scratch_folder(), self.folder / f"{name}.log"
        options = [f"--address={self.settings['RAY_ADDRESS']}"]
        if name == "head":
            options = ["--head", f"--port={self.port}", f"--temp-dir={scratch}/ray"]
            options += ["--include-dashboard=false"]
        options += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--object-store-memory={80 << 20}"]
        options += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        command = [sys.executable, "-P", "-c", RAY_START, str(scratch), "--block", *options]
        environment = self.environment | {"MIXLAB_HOME": str(self.home(name))}
        environment |= {"PYTHONUNBUFFERED": "1"} | ({"RAY_NODE_TYPE_NAME": name} if managed else {})
        environment.pop("MIXLAB_DATABASE_URL", None)
        file = self.enter_context(log.open("wb"))
        guard = self.guards[name] = self.enter_context(
            guarded_process(command, environment=environment, scratch=scratch, log=file)
        )
        self.callback(_kill_below, guard)
        assert any(b"Ray runtime started" in line for line in guard.stdout), log.read_text()

    def kill(self, name):
        """As when its machine dies."""
        _kill_below(self.guards[name])
        wait_until(lambda: self.guards[name].poll() is not None)

    def processes(self):
        guards = (guard for guard in self.guards.values() if guard.poll() is None)
        return [p for guard in guards for p in psutil.Process(guard.pid).children(recursive=True)]

    def driver(self, scenario):
        """Starts a process that runs a function of scenarios.py on this cluster."""
        script = Path(__file__).with_name("scenarios.py")
        return subprocess.Popen(
            [sys.executable, "-P", script, scenario, self.folder],
            env=self.environment,
            stdout=subprocess.PIPE,
            text=True,
        )


def findings(driver):
    output = driver.communicate()[0]
    assert driver.returncode == 0
    return json.loads(output)


def _kill_below(guard):
    if guard.poll() is None:
        for process in psutil.Process(guard.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
