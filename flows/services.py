"""Local services that outlast one study, so that many can share them."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mixlab.cluster.guard import guarded, scratch_folder
from mixlab.environment import home, service_environment
from mixlab.errors import MixlabError
from mixlab.flows.prefect_server import starting_prefect


@contextmanager
def local_services() -> Iterator[dict[str, str]]:
    """Starts Prefect and Ray, and yields the variables that name them and an MLflow database."""
    scratch, log = scratch_folder(), home() / "logs" / "services.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    command, environment = (
        [sys.executable, "-P", "-m", __name__, str(scratch)],
        service_environment(),
    )
    with (
        log.open("ab") as file,
        guarded(command, environment=environment, scratch=scratch, log=file) as guard,
    ):
        assert guard.stdout is not None
        if not (line := guard.stdout.readline()):
            raise MixlabError(f"The services did not start. The log is {log}.")
        named = {name: value for name, value in json.loads(line).items() if name not in os.environ}
        yield {"MLFLOW_TRACKING_URI": f"sqlite:///{home() / 'mlflow.db'}", **named}


def _serve(scratch: Path) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with starting_prefect():
        from mixlab.cluster.connection import connect

        address = connect(scratch)
    print(json.dumps({**os.environ, "RAY_ADDRESS": address}), file=answer, flush=True)
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
