"""Scores one model on one source's held-out documents."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from mixlab.evals.fake_quant import Quantization, quantize
from mixlab.steps.data.documents import shards_of
from mixlab.steps.evals.score import InferenceStep
from mixlab.steps.step import StepContext
from mixlab.storage.artifacts import StepOutput


class ScoreBpb(InferenceStep):
    kind: ClassVar[str] = "bpb"

    max_bytes: int
    half: int | None = None
    """Of the held-out documents, in a study that tunes on the other."""
    quantize: Quantization | None = None
    source: int = Field(default=0, exclude=True)
    """Its number among those that the input `leaks` searched for."""

    def run(self, work: StepContext) -> StepOutput:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from mixlab.evals.bpb import bits_per_byte, score_documents, standard_error
        from mixlab.evals.held_out import held_out_sample
        from mixlab.evals.routing import routing_shares

        leaks = work.inputs.get("leaks")
        left = shards_of(leaks, str(self.source)) if leaks else []
        if not left and (stored := self.reuse(work)):
            return stored
        model, tokenizer = self.load(work)
        documents = work.inputs["documents"]
        held_out = left or shards_of(documents, "held_out") or shards_of(documents)
        sample = held_out_sample([shard.open_file for shard in held_out], self.max_bytes, self.half)

        def passages() -> Iterator[list[int]]:
            return ([tokenizer.opening.token, *tokenizer.encode(each.text)] for each in sample)

        rounding = quantize(model, self.quantize, passages())
        scores = score_documents(model, tokenizer, sample)
        table = pa.Table.from_pylist([score._asdict() for score in scores])
        pq.write_table(table, work.folder / "documents.parquet")
        facts: dict[str, Any]
        facts = {"documents": len(scores), "bytes": sum(score.bytes for score in scores)}
        facts["tokens"] = sum(score.tokens for score in scores)
        if not math.isfinite(value := bits_per_byte(scores)):
            return StepOutput(facts=facts, diverged=f"the held-out loss is {value}")
        facts["stderr"] = standard_error(scores)
        if routing := routing_shares(model, passages()):
            facts["routing"] = routing
        notes = [self.quantize.note] if self.quantize else []
        if leaks and (copied := leaks.facts["copied_bytes"][self.source]):
            searched = leaks.facts["searched_bytes"][self.source]
            notes.append(
                f"{copied:,} of {searched:,} held-out bytes have a copy in the training text and "
                "were not scored."
            )
        return StepOutput(facts=facts | rounding, scores={"bpb": value}, notes=notes)
