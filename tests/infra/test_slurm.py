"""slurm.sbatch on two nodes of this machine, with stand-ins for `srun` and `scontrol`."""

import json
import os
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from infra.local import _free_ports
from mixlab.environment import service_environment
from mixlab.storage import artifact_storage
from tests.commands import alive, checkpoints_in, listening, wait_until
from tests.examples import scores_of, undisturbed, write_study
from tests.infra.kuberay import ALLOW_WORKERS, INFRA

# Like Slurm, this kills all that the step started when the step ends or `srun` is terminated.
SRUN = f"""#!{sys.executable}
import itertools, os, signal, subprocess, sys
from mixlab.cluster import guard

command = list(itertools.dropwhile(lambda word: word.startswith("--"), sys.argv[1:]))
if command[2:4] == ["-m", "mixlab.cluster.node"]:
    node = "runpy.run_module('mixlab.cluster.node', run_name='__main__')"
    command[2:4] = "-c", {ALLOW_WORKERS!r} + node
reading, writing = os.pipe()
scratch = guard.scratch_folder()
stop_at_once = "from mixlab.cluster import guard as g; g.GRACE_SECONDS = 0; import sys; "
step = subprocess.Popen(
    [sys.executable, "-c", stop_at_once + "sys.exit(g._main(*sys.argv[1:]))", scratch, *command],
    stdin=reading,
    start_new_session=True,
)
signal.signal(signal.SIGTERM, lambda *_: os.close(writing))
sys.exit(step.wait())
"""
SCONTROL = '#!/bin/sh\necho "$3" | tr , "\\n"\n'


@contextmanager
def sbatch(folder, *arguments, srun=SRUN):
    (tools := folder / "bin").mkdir()
    for name, text in {"srun": srun, "scontrol": SCONTROL}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    environment = service_environment() | {
        "PATH": os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_NODELIST": "127.0.0.1,localhost",
        "RAY_PORT": str(_free_ports(1)[0]),
    }
    with (folder / "slurm.out").open("w") as log:
        job = subprocess.Popen(
            ["bash", INFRA / "slurm.sbatch", *map(str, arguments)],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    with job:
        try:
            yield job
        finally:
            job.terminate()


def test_the_script_asks_for_a_command(tmp_path):
    with sbatch(tmp_path) as job:
        assert job.wait() == 2
    assert "Name a mixlab command" in (tmp_path / "slurm.out").read_text()


def test_a_node_that_does_not_start_ends_the_job_and_leaves_no_token(tmp_path):
    with sbatch(tmp_path, "doctor", srun="#!/bin/sh\nexit 1\n") as job:
        assert job.wait() == 1
    assert "Ray stopped on 127.0.0.1." in (tmp_path / "slurm.out").read_text()
    assert not list(tmp_path.glob(".ray-token-*"))


@pytest.mark.long
def test_a_study_runs_across_the_allocation(tmp_path):
    study = write_study(tmp_path, compute={"workers": 2, "threads": os.cpu_count()})
    with sbatch(tmp_path, "run", study, "--json") as job:
        output, _ = job.communicate()
    assert job.returncode == 0, output + (tmp_path / "slurm.out").read_text()
    (run,) = json.loads(output)["runs"]
    alone = undisturbed(write_study(tmp_path / "alone"), tmp_path / "other")
    assert run["metrics"] == pytest.approx(scores_of(alone)[0], abs=1e-4)


@pytest.mark.long
def test_a_job_keeps_its_token_private_and_leaves_nothing_when_it_is_stopped(tmp_path, home):
    mixture = {"shares": {"code": 1}, "tokens": "100M", "max_epochs": 1e6}
    study = write_study(tmp_path, mixture=mixture, compute={"checkpoint_every": 5})
    with sbatch(tmp_path, "run", study, "--json") as job:
        wait_until(lambda: checkpoints_in(artifact_storage()), job)
        started = psutil.Process(job.pid).children(recursive=True)
        raylets = [process for process in started if process.name() == "raylet"]
        assert len(raylets) == 2
        assert listening(started) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

        (file,) = tmp_path.glob(".ray-token-*")
        token, node = file.read_text().strip(), raylets[0].environ()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert not [p for p in started if token in str(p.as_dict(["cmdline", "environ"]))]
        join, other = [sys.executable, "-c", "import ray; ray.init()"], {"RAY_AUTH_TOKEN": "wrong"}
        refused = subprocess.run(join, env=node | other, capture_output=True, text=True)
        assert "AuthenticationError" in refused.stderr

        job.terminate()
        output, _ = job.communicate()
    assert (job.returncode, json.loads(output)["status"]) == (143, "cancelled")
    assert not alive(started)
    assert not file.exists()
    assert not Path(node["MIXLAB_HOME"]).parent.exists()
    kept = [tmp_path / "slurm.out", *(path for path in home.rglob("*") if path.is_file())]
    assert not [path for path in kept if token.encode() in path.read_bytes()]
