"""Local services that outlast one study, so that many can share them."""

import json
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.cluster.hardware import OWN_RAY
from mixlab.credentials import UI_PASSWORD, filter_secrets
from mixlab.environment import service_environment, writable_home
from mixlab.errors import InputError, MixlabError
from mixlab.redaction import describe, pop_secret, redact_logs
from mixlab.services.servers import BindSettings, mlflow_server, prefect_server


class Services(NamedTuple):
    environment: dict[str, str]
    """The variables with which a process uses them."""
    alive: Callable[[], bool]
    log: Path


@contextmanager
def local_services(ui: BindSettings) -> Iterator[Services]:
    """Starts whichever of Prefect, MLflow and Ray the environment does not name."""
    home = writable_home()
    environment = filter_secrets(
        service_environment(), "postgres", "prefect", "mlflow", "ray", "s3", "hub"
    )
    environment[UI_PASSWORD.variable] = UI_PASSWORD.get_or_create(home)
    scratch, log = scratch_folder(), home / "logs" / "services.log"
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-P", "-m", __name__, str(scratch), json.dumps(ui)]
    with (
        log.open("ab") as file,
        guarded_process(command, environment=environment, scratch=scratch, log=file) as guard,
    ):
        assert guard.stdout is not None
        answer = json.loads(guard.stdout.readline() or "{}")
        if "refused" in answer:
            raise InputError(answer["refused"])
        if "environment" not in answer:
            cause = answer.get("crashed", "The services did not start.")
            raise MixlabError(f"{cause} The log is {log}.")
        named = {k: v for k, v in answer["environment"].items() if os.environ.get(k) != v}
        yield Services(named, lambda: guard.poll() is None, log)


def _serve(scratch: Path, ui: BindSettings) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    redact_logs()
    own_ray = not os.environ.get("RAY_ADDRESS")
    try:
        with prefect_server(ui) as prefect, mlflow_server(ui) as mlflow:
            if own_ray:
                from mixlab.cluster.connection import connect, node_sizes

                os.environ["RAY_ADDRESS"] = os.environ[OWN_RAY] = connect(scratch)
    except MixlabError as error:
        kind = "refused" if isinstance(error, InputError) else "crashed"
        print(json.dumps({kind: describe(error)}), file=answer, flush=True)
        return
    pop_secret(UI_PASSWORD.variable)
    print(json.dumps({"environment": dict(os.environ)}), file=answer, flush=True)
    while not select.select([0], [], [], 2)[0]:
        for server in filter(None, (prefect, mlflow)):
            server.revive()
        if own_ray and not node_sizes():  # This fails if the head has died, which ends them too.
            return


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), BindSettings(*json.loads(sys.argv[2])))
    os._exit(0)
