"""Record in the store which steps each study needs, so that `gc` does not remove them.

Databases that share a store share no lock, so `gc` and a starting study coordinate through the
store itself. Each writes first and reads second: the study writes its claim and then looks for
removals, and `gc` announces a removal and then looks for claims. At least one sees the other.
"""

import json
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from mixlab.errors import MixlabError
from mixlab.retry import announce
from mixlab.storage import Storage

CLAIMS, REMOVALS = "claims", "removals"
REGISTRY = "MLflow's registry"
"""The `database` of a registered model's claim, whose `revision` is the model's version."""
LEASE_SECONDS = 20.0
"""How long a study waits for an announced removal. `gc` uses only the first half of that."""


class Claim(BaseModel):
    """The keys of the steps and of the code that one revision of a study needs."""

    format: int = 1
    id: str
    """The id of the revision."""
    name: str
    revision: int
    database: str
    """The database in which the revision is recorded, for people to read."""
    keys: set[str]


def claim_name(database_id: str, study_id: str) -> str:
    return f"{CLAIMS}/{database_id}/{study_id}.json"


def list_claims(storage: Storage) -> dict[str, str | None]:
    """Return each claim's ETag by its name. A file that is still being written is left out."""
    found = storage.list_files(CLAIMS).items()
    return {f"{CLAIMS}/{name}": entry.etag for name, entry in found if name.endswith(".json")}


def read_claim(storage: Storage, name: str) -> Claim | None:
    if (text := storage.read(name)) is None:
        return None
    try:
        return Claim.model_validate_json(text)
    except ValidationError:
        raise MixlabError(
            f"{storage.address(name)} is damaged, so it is not known which files its study needs. "
            "Run that study again, or delete this file if the study is no longer wanted."
        ) from None


def write_claim(storage: Storage, database_id: str, claim: Claim) -> None:
    storage.write(claim_name(database_id, claim.id), claim.model_dump_json())


def await_removals(storage: Storage, keys: Collection[str]) -> None:
    """Wait for any `gc` that is removing these steps. Call it between claiming and using them."""
    names = [
        f"{REMOVALS}/{name}" for name in storage.list_files(REMOVALS) if name.endswith(".json")
    ]
    deadline = time.monotonic() + LEASE_SECONDS
    for name in names:
        with suppress(ValueError):
            if set(json.loads(storage.read(name) or "[]")).isdisjoint(keys):
                continue
        announce("Waiting for `mixlab gc`, which is removing steps of this study.")
        while storage.read(name) is not None and time.monotonic() < deadline:
            time.sleep(0.1)
        storage.remove(name)  # A `gc` that is past its lease no longer acts on this file.


@contextmanager
def announce_removal(storage: Storage, keys: Collection[str]) -> Iterator[Callable[[], bool]]:
    """Announce a removal, and yield a test of whether studies are still certain to wait for it."""
    name = f"{REMOVALS}/{uuid.uuid4().hex}.json"
    end = time.time() + LEASE_SECONDS / 2  # This clock also runs while a laptop sleeps.
    storage.write(name, json.dumps(sorted(keys)))
    try:
        yield lambda: time.time() < end
    finally:
        storage.remove(name)
