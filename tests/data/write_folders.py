"""The peers' side of test_peers.py, run in their own environment.

It writes `texts.json` as each tool would, and puts what each folder holds in `expected.json`.
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {"HF_HOME": str(Path("hf").absolute()), "HF_HUB_OFFLINE": "1"}

import datasets
import deltalake
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter, ParquetWriter

texts, tokenizer = json.loads(Path("texts.json").read_text()), sys.argv[1]
table = pa.table({"text": texts, "n": range(60), "repo": [f"r/{n % 3}" for n in range(60)]})
whole, expected = datasets.Dataset(table), {}


def changed(data):
    data = data.map(lambda row: {"text": row["text"] + "!"}).shuffle(seed=0)
    return data.filter(lambda row: row["n"] % 2)


whole.save_to_disk("used", num_shards=3)
changed(datasets.load_from_disk("used")).save_to_disk("changed")
whole.train_test_split(0.25, seed=0).save_to_disk("split")
changed(datasets.load_from_disk("split"))
for name in ("used", "changed"):
    expected[name] = list(datasets.load_from_disk(name)["text"])
expected["split"] = list(datasets.load_from_disk("split")["train"]["text"])
for split, part in whole.train_test_split(0.25, seed=1).items():
    part.to_parquet(f"hub/data/{split}-00000-of-00001.parquet")
expected["hub"] = list(datasets.load_dataset("hub", split="train")["text"])

written = []
pq.write_to_dataset(table, "hive", partition_cols=["repo"], metadata_collector=written)
pq.write_metadata(table.schema, "hive/_common_metadata")
pq.write_metadata(table.drop_columns("repo").schema, "hive/_metadata", metadata_collector=written)
expected["hive"] = ds.dataset("hive", partitioning="hive").to_table()["text"].to_pylist()

for name in ("delta", "delta-checkpoint"):
    deltalake.write_deltalake(name, table[:20], partition_by="repo")
    deltalake.write_deltalake(name, table[20:40], mode="overwrite")
    if name == "delta-checkpoint":
        deltalake.DeltaTable(name).create_checkpoint()
        Path(name, "_delta_log", f"{0:020}.json").unlink()
    deltalake.write_deltalake(name, table[40:], mode="append")
    deltalake.DeltaTable(name).delete("n = 30")
    expected[name] = [text for n, text in enumerate(texts) if n >= 20 and n != 30]

writers = {
    "jsonl": JsonlWriter,
    "parquet": ParquetWriter,
    "tokens": lambda to: DocumentTokenizer(to, tokenizer, eos_token="<|end|>"),
    "tokens-no-eos": lambda to: DocumentTokenizer(to, tokenizer, eos_token=None),
    "tokens-megatron": lambda to: MegatronDocumentTokenizer(to, "all", tokenizer, "<|end|>"),
}
for name, writer in writers.items():
    documents = [Document(text, str(n)) for n, text in enumerate(texts)]
    LocalPipelineExecutor([documents, writer(name)], logging_dir=f"{name}/logs").run()
    expected[name] = texts
Path("expected.json").write_text(json.dumps(expected))
