"""Starts the services that tests share, prints the environment that names them, and waits."""

import json
import os
import sys
from pathlib import Path

from mixlab.cluster.connection import connect
from mixlab.flows.prefect_server import starting_prefect

if __name__ == "__main__":
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with starting_prefect():
        address = connect(Path(sys.argv[1]))
    print(json.dumps({**os.environ, "RAY_ADDRESS": address}), file=answer, flush=True)
    os.read(0, 1)
    os._exit(0)
