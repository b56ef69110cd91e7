"""`architecture.json`, which lies beside a decoder's weights. Reading it needs no torch."""

import json
from pathlib import Path
from typing import Any

from mixlab.errors import check_format
from mixlab.model.architecture import Architecture

FORMAT = 1
DESCRIPTION = "architecture.json"


def write_architecture(architecture: Architecture, folder: Path) -> None:
    description = {"format": FORMAT, "architecture": architecture.model_dump(mode="json")}
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2))


def parse_architecture(description: dict[str, Any], label: object) -> Architecture:
    check_format(description["format"], FORMAT, label)
    return Architecture.from_stored(description["architecture"])
