import os
import sys

import psutil

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.cluster.resources import Capacity, Resources

ABANDONS_A_CHILD = "import subprocess as s; print(s.Popen(['sleep', '600'], process_group=0).pid)"


def test_an_orphan_is_ended_and_the_status_is_the_commands(tmp_path):
    command, scratch = [sys.executable, "-c", f"{ABANDONS_A_CHILD}; exit(3)"], scratch_folder()
    with (
        (tmp_path / "log").open("wb") as log,
        guarded_process(command, environment=os.environ, scratch=scratch, log=log) as guard,
    ):
        orphan = int(guard.stdout.readline())
    assert (psutil.pid_exists(orphan), scratch.exists(), guard.returncode) == (False, False, 3)


def test_more_workers_or_threads_than_cores_still_fit():
    two_cores = Capacity(cpus=2, gpus=0, node_cpus=2, node_gpus=0)
    assert Resources(workers=3).cpus_each(two_cores) * 3 <= 2
    assert Resources(threads=8).cpus_each(two_cores) == 2
    assert (Resources().load(two_cores), Resources(workers=2).load(two_cores)) == (0.5, 1)
