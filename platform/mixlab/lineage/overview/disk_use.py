"""Measures the stored bytes of each study, with those that other studies also need apart."""

from collections import Counter, defaultdict
from typing import Any

from sqlalchemy import select

from mixlab.environment import home
from mixlab.lineage.binding import Installation, check_binding, code_keys
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import BindingRow, StepRow, StudyRow, StudyStepRow
from mixlab.lineage.gc import awaited_weights
from mixlab.storage.claims import CLAIMS, claim_name, list_claims, read_claim
from mixlab.storage.folder import FolderStorage
from mixlab.usercode.contents import KIND as CODE


def _beside_the_store(store: str) -> dict[str, int]:
    """Return the bytes of each of the home's own files and folders, such as `mlflow`."""
    sizes = {}
    for path in sorted(home().iterdir()):
        if path.is_file():
            sizes[path.name] = path.lstat().st_size
        elif str(path) != store:
            sizes[path.name] = sum(f.size for f in FolderStorage(path).list_files("").values())
    return {name: size for name, size in sizes.items() if size}


def measure_disk_use() -> dict[str, Any]:
    """Return each study's `own` and `shared` bytes, over all the revisions that it keeps.

    A step is shared if a study of another name needs it, in this database or in any other that
    uses the store. A step's bytes include its checkpoints and its failed attempts.
    """
    check_binding(installation := Installation())
    storage, users = installation.storage, defaultdict[str, set[str]](set)
    with transaction(write=False) as session:
        database_id = session.scalar(select(BindingRow.database_id)) or ""
        rows = session.execute(select(StudyRow.id, StudyRow.name, StudyRow.kept, StudyRow.report))
        revisions = rows.all()
        uses = select(StudyStepRow.step_key, StudyRow.name).join(StudyRow).where(StudyRow.kept)
        for key, name in (*session.execute(uses), *awaited_weights(session)):
            users[key].add(name)
        for row in (row for row in revisions if row.kept):
            for key in code_keys(session, [row.id]):
                users[key].add(row.name)
        known = set(session.scalars(select(StepRow.key)))
    for row in revisions:
        if row.report:
            users[row.report].add(row.name)
    ours = {claim_name(database_id, row.id) for row in revisions if row.kept}
    for name in list_claims(storage).keys() - ours:
        if claim := read_claim(storage, name):
            for key in claim.keys:
                users[key].add(f"{claim.name} in {claim.database}")

    sizes, total = Counter[str](), 0
    for path, entry in storage.list_files("").items():
        total += entry.size
        if not path.startswith(f"{CLAIMS}/"):
            sizes[key := path if path.count("/") < 2 else path.split("/")[1]] += entry.size
            if path.startswith(f"{CODE}/"):
                known.add(key)
    own, shared, partners = Counter[str](), Counter[str](), defaultdict[str, set[str]](set)
    for key, size in sizes.items():
        for name in users[key]:
            (shared if len(users[key]) > 1 else own)[name] += size
            partners[name] |= users[key] - {name}
    kept = Counter(row.name for row in revisions if row.kept)
    return {
        "store": storage.address(),
        "bytes": total,
        "studies": [
            {"name": name, "revisions": kept[name], "own": own[name], "shared": shared[name]}
            | {"shared_with": sorted(partners[name])}
            for name in sorted({row.name for row in revisions}, key=lambda n: (-own[n], n))
        ],
        "unused": sum(size for key, size in sizes.items() if key in known and not users[key]),
        "home": _beside_the_store(storage.address()),
    }
