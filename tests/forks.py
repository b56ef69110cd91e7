"""Starts the fork servers of tests/startup/, which spare drivers and workers their imports."""

import sys
from contextlib import ExitStack, contextmanager

from mixlab.cluster.guard import guarded_process, scratch_folder
from tests.startup.sitecustomize import SERVERS, address_of


@contextmanager
def fork_servers(environment, log):
    """Fork the drivers and workers whose Ray and Prefect settings are this environment's."""
    # Ray finds the room for a process's title by its first variable, which a fork must not replace.
    environment = {SERVERS: environment[SERVERS]} | environment
    with log.open("ab") as file, ExitStack() as servers:
        for program in ("driver", "worker"):
            address = address_of(program, environment)
            command = [sys.executable, "-P", "-m", "fork_server", program, address]
            guard = servers.enter_context(
                guarded_process(
                    command, environment=environment, scratch=scratch_folder(), log=file
                )
            )
            assert guard.stdout.readline(), log.read_text()
        yield
