"""Scores one model on one source's held-out documents."""

import math
from typing import ClassVar

from pydantic import Field

from mixlab.cluster.needs import Capacity, Needs
from mixlab.model.architecture import Architecture
from mixlab.steps.device import claim_device, model_needs
from mixlab.steps.documents import shards_of
from mixlab.steps.step import Step, Work
from mixlab.steps.tokenizer import load_tokenizer
from mixlab.steps.train import opened_checkpoint
from mixlab.store.artifacts import Product
from mixlab.train.compute import Compute


class ScoreBpb(Step):
    kind: ClassVar[str] = "bpb"

    max_bytes: int
    step: int | None = None
    """A checkpoint along the way, in place of the last."""
    model: Architecture = Field(exclude=True)
    """For sizing the work. The key has the model through its input."""

    def needs(self, compute: Compute, capacity: Capacity) -> Needs:
        return model_needs(self.model, 1, compute, capacity)

    def run(self, work: Work) -> Product:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from mixlab.evals.bpb import bits_per_byte, score_documents
        from mixlab.evals.held_out import held_out_sample
        from mixlab.model.weights import load_decoder

        with opened_checkpoint(work.inputs["model"], self.step) as checkpoint:
            model = load_decoder(checkpoint, claim_device(work))
        model.kernel = work.compute.kernel
        held_out = [shard.file for shard in shards_of(work.inputs["documents"], "held_out")]
        tokenizer = load_tokenizer(work.inputs["tokenizer"])
        scores = score_documents(model, tokenizer, held_out_sample(held_out, self.max_bytes))
        table = pa.Table.from_pylist([score._asdict() for score in scores])
        pq.write_table(table, work.folder / "documents.parquet")
        facts = {"documents": len(scores), "bytes": sum(score.bytes for score in scores)}
        facts["tokens"] = sum(score.tokens for score in scores)
        if not math.isfinite(value := bits_per_byte(scores)):
            return Product(facts=facts, diverged=f"the held-out loss is {value}")
        return Product(facts=facts, scores={"bpb": value})
