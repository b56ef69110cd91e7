"""datatrove's side of `data.py`. It runs in its own environment, and prints its seconds.

Usage: datatrove_peer.py tokenize|dedup CORPUS OUTPUT TOKENIZER
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.text import TextNormConfig
from datatrove.utils.word_tokenizers import WhitespaceTokenizer

job, corpus, output, tokenizer = sys.argv[1:]
FILES, CORES = len(list(Path(corpus).iterdir())), os.cpu_count() or 1


def run(name: str, tasks: int, *pipeline: Any) -> None:
    logs, workers = f"{output}/logs/{name}", min(tasks, CORES)
    LocalPipelineExecutor([*pipeline], tasks, workers, logs, start_method="fork").run()


def tokenize() -> None:
    writer = DocumentTokenizer(output, tokenizer, eos_token="!", shuffle_documents=False)
    run("tokenize", FILES, JsonlReader(corpus), writer)


def remove_duplicates() -> None:
    as_is = dict.fromkeys(vars(TextNormConfig()), False)
    config = MinhashConfig(5, 14, 8, norm_config=TextNormConfig(**as_is))
    signed, pairs, removed = (f"{output}/{name}" for name in ("signed", "pairs", "removed"))
    signing = dedup.MinhashDedupSignature(signed, config, WhitespaceTokenizer())
    run("sign", FILES, JsonlReader(corpus), signing)
    run("buckets", config.num_buckets, dedup.MinhashDedupBuckets(signed, pairs, config=config))
    run("cluster", 1, dedup.MinhashDedupCluster(pairs, removed, config))
    writer = JsonlWriter(f"{output}/kept", compression=None)
    run("filter", FILES, JsonlReader(corpus), dedup.MinhashDedupFilter(removed), writer)


began = time.perf_counter()
{"tokenize": tokenize, "dedup": remove_duplicates}[job]()
seconds = time.perf_counter() - began
kept = sum(path.read_bytes().count(b"\n") for path in Path(output).glob("kept/*"))
print(json.dumps({"seconds": seconds, "kept": kept}))
