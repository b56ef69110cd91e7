"""Start a local Prefect, MLflow and Ray that many studies share, and keep them running."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mixlab.cluster.child import Parent, Result, child_main, start_child
from mixlab.cluster.hardware import OWN_RAY
from mixlab.credentials import UI_PASSWORD, filter_secrets
from mixlab.environment import service_environment, writable_home
from mixlab.redaction import pop_secret
from mixlab.services.servers import BindSettings, mlflow_server, prefect_server


class Services(NamedTuple):
    environment: dict[str, str]
    """The variables that point a process at the services."""
    alive: Callable[[], bool]
    log: Path


@contextmanager
def local_services(ui: BindSettings) -> Iterator[Services]:
    """Start whichever of Prefect, MLflow and Ray the environment does not name."""
    home = writable_home()
    environment = filter_secrets(
        service_environment(), "postgres", "prefect", "mlflow", "ray", "s3", "hub"
    )
    environment[UI_PASSWORD.variable] = UI_PASSWORD.get_or_create(home)
    log = home / "logs" / "services.log"
    with start_child(__name__, ui, environment=environment, log=log) as child:
        variables = child.result("The services did not start.")
        changed = dict(variables.items() - os.environ.items())
        yield Services(changed, lambda: child.process.poll() is None, log)


def _supervise(parent: Parent, ui: BindSettings) -> None:
    """Start the services, and then restart any server that dies. This returns if Ray dies."""
    own_ray = not os.environ.get("RAY_ADDRESS")
    with prefect_server(ui) as prefect, mlflow_server(ui) as mlflow:
        if own_ray:
            from mixlab.cluster.connection import connect, node_sizes

            os.environ["RAY_ADDRESS"] = os.environ[OWN_RAY] = connect(parent.scratch)
    pop_secret(UI_PASSWORD.variable)
    parent.emit(Result(dict(os.environ)))
    while not own_ray or node_sizes():  # This raises if Ray's head has died.
        time.sleep(2)
        for server in filter(None, (prefect, mlflow)):
            server.revive()


if __name__ == "__main__":
    child_main(_supervise)
