"""A study of one made-up source, for the rehearsals that count what is fetched."""

import json
import random

import mixlab
from mixlab.data import split
from tests.data.corpora import prose, saved_records
from tests.examples import do_steps, write_study


def study_of(folder, packing, *, documents=200, context=256, rows=24, shard_bytes=60_000, **more):
    """A document has about 1,000 tokens."""
    draw = random.Random(0)
    records = (
        {"text": prose(n, draw.randrange(1, 300)), "repo": f"r{n % 17}", "path": f"{n}.txt"}
        for n in range(documents)
    )
    saved_records(folder / "corpus.jsonl", records)
    source = {"path": "corpus.jsonl", "repository": "repo", "shard_bytes": shard_bytes}
    return write_study(
        folder,
        sources={"text": source},
        tokenizer="bytes",
        packing={"kind": packing, "pool": 50_000} if packing == "best_fit" else packing,
        mixture={"shares": {"text": 1}, "tokens": rows * context},
        model={"layers": 1, "width": 16, "heads": 1, "context": context},
        train={"batch": 8},
        **more,
    )


def study_of_shards(folder, shards):
    """Each training shard has one document, and one more document is held out."""
    names = sorted((f"r{n}" for n in range(1000)), key=lambda name: split.unit_hash(name.encode()))
    chosen = [*names[-shards:], names[0]]
    records = ({"text": prose(n, 280), "repo": name} for n, name in enumerate(chosen))
    saved_records(folder / "corpus.jsonl", records)
    source = {"path": "corpus.jsonl", "repository": "repo", "shard_bytes": 1000}
    return write_study(
        folder,
        sources={"text": source},
        tokenizer="bytes",
        packing="repository",
        mixture={"shares": {"text": 1}, "tokens": 1024},
        model={"layers": 1, "width": 16, "heads": 1, "context": 256},
    )


def with_data(study):
    do_steps(mixlab.plan(study).only_data())
    return mixlab.plan(study)


def as_released(s3, prefix=""):
    """Removes from the objects under a prefix all that the first release did not store."""
    for key in [key for key in s3.objects if key.startswith(prefix)]:
        if "/crc32/" in key or "/derived/" in key:
            del s3.objects[key]
        elif key.endswith("manifest.json"):
            fields = json.loads(s3.objects[key])
            later = {"sizes", "etags"} if "step" in fields else {"sizes", "derived"}
            s3.put(key, json.dumps({k: v for k, v in fields.items() if k not in later}).encode())
