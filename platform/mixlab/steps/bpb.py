"""Scores one model on one source's held-out documents."""

import math
from typing import ClassVar

from pydantic import Field

from mixlab.cluster.needs import Capacity, Needs
from mixlab.model.architecture import Architecture
from mixlab.steps.device import claim_device, model_needs
from mixlab.steps.step import Step, Work
from mixlab.steps.tokenizer import load_tokenizer
from mixlab.steps.train import is_of_the_model, last_checkpoint
from mixlab.store.artifacts import Product
from mixlab.train.compute import Compute


class ScoreBpb(Step):
    kind: ClassVar[str] = "bpb"

    max_bytes: int
    model: Architecture = Field(exclude=True)
    """For sizing the work. The key has the model through its input."""

    def needs(self, compute: Compute, capacity: Capacity) -> Needs:
        return model_needs(self.model, 1, compute, capacity)

    def reads(self, role: str, file: str) -> bool:
        return is_of_the_model(file) if role == "model" else file != "train.parquet"

    def run(self, work: Work) -> Product:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from mixlab.evals.bpb import bits_per_byte, score_documents
        from mixlab.evals.held_out import held_out_sample
        from mixlab.model.weights import load_decoder

        checkpoint = last_checkpoint(work.inputs["model"])
        assert checkpoint is not None
        model = load_decoder(checkpoint, claim_device(work))
        model.kernel = work.compute.kernel
        scores = score_documents(
            model,
            load_tokenizer(work.inputs["tokenizer"]),
            held_out_sample(work.inputs["documents"].folder, self.max_bytes),
        )
        table = pa.Table.from_pylist([score._asdict() for score in scores])
        pq.write_table(table, work.folder / "documents.parquet")
        facts = {"documents": len(scores), "bytes": sum(score.bytes for score in scores)}
        if not math.isfinite(value := bits_per_byte(scores)):
            return Product(facts=facts, diverged=f"the held-out loss is {value}")
        return Product(facts=facts, scores={"bpb": value})
