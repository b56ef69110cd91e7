"""Translate between the two addresses of the files that MLflow keeps in the home.

The database has `file://` addresses, since a client that opens it directly can use no other. The
server gives out `mlflow-artifacts:` addresses in their place, which any machine can fetch from it.
"""

import re
from pathlib import Path

from mixlab.environment import home
from mixlab.tracking.mlflow_client import uses_local_database

SERVED = "mlflow-artifacts:/"


class ArtifactLocations:
    def __init__(self) -> None:
        self.root = home() / "mlflow" / "artifacts"
        # The home's own database moves with the home, so it may name the folder by an old path.
        root = "file://.*/mlflow/artifacts" if uses_local_database() else None
        self._in_root = re.compile(f"^{root or re.escape(self.root.as_uri())}(/|$)")

    def served(self, location: str) -> str:
        """Return the server's address of a location in `root`, and any other unchanged."""
        return self._in_root.sub(SERVED, location)

    def folder(self, location: str) -> Path | None:
        """Return the folder that either address stands for, or None if it is not in `root`."""
        found = re.fullmatch(f"{SERVED}(?!/)(.*)", self.served(location))
        return self.root / found[1] if found and ".." not in found[1].split("/") else None
