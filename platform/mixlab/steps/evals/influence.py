"""Fits a model's curvature once, and scores what it was trained on against queries."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from mixlab.data.rows import Segment
from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.errors import InputError, MixlabError
from mixlab.evals.prompts import encode_pair
from mixlab.files import json_digest
from mixlab.influence.analyses import analyses, source_scores
from mixlab.influence.settings import Query, Tracing
from mixlab.influence.tally import Origin, Tally
from mixlab.influence.words import Bm25, occurs_in
from mixlab.steps.device import claim_device
from mixlab.steps.evals.score import ScoreModel
from mixlab.steps.evals.seen import Seen, document_ids, role_in, seen_by
from mixlab.steps.evals.task import load_tasks
from mixlab.steps.models.train import Train, opened_checkpoint
from mixlab.steps.step import Step, Work
from mixlab.storage.artifacts import Product, Stored

if TYPE_CHECKING:
    import torch

    from mixlab.influence.gradients import Traced
    from mixlab.model.decoder import Decoder

UNTRACEABLE = "influence cannot be traced through a merge or an adapter. Trace an earlier phase."
PART_TOKENS = 2**17
FLOPS_PER_BYTE = 2 * 10**4  # in the time that a data step takes for one
EXPLAINED = 10
"""A query's top documents whose tokens are scored too."""


def _save(groups: Mapping[str, Sequence["torch.Tensor"]], folder: Path) -> None:
    from safetensors.torch import save_file

    tensors = {
        f"{name}/{n}": t.contiguous() for name, own in groups.items() for n, t in enumerate(own)
    }
    save_file(tensors, folder / "matrices.safetensors", {"format": "1"})


def _load(made: Stored, kind: Any, device: "torch.device") -> dict[str, Any]:
    from safetensors.torch import load_file

    with made.file() as path:
        tensors = {name: t.to(device, copy=True) for name, t in load_file(path).items()}
    names = sorted({name.rpartition("/")[0] for name in tensors})
    return {
        name: kind(*(tensors[f"{name}/{n}"] for n in range(len(kind._fields)))) for name in names
    }


def _decoder(made: Stored, device: "torch.device") -> "Decoder":
    from mixlab.model.weights import load_decoder

    with opened_checkpoint(made) as checkpoint:
        return load_decoder(checkpoint, device)


def as_piece(query: Query, tokenizer: Tokenizer, context: int) -> Segment:
    """With loss on the completion alone."""
    prompt, (completion,) = encode_pair(tokenizer, query.prompt, [query.completion])
    if not (query.completion and completion):
        raise InputError(f"The completion of {query.prompt[:60]!r} is empty. Give it some text.")
    if len(ids := np.array([*prompt, *completion])) > context + 1:
        raise InputError(
            f"The query {query.prompt[:60]!r} has {len(ids) - 1:,} tokens with its completion, and "
            f"the model's context is {context:,}. Shorten it."
        )
    return Segment(0, ids, 1, len(ids), len(prompt))


def _text(piece: Segment, tokenizer: Tokenizer) -> str:
    return tokenizer.decode(piece.ids[piece.start : piece.end])


class OnTraining(ScoreModel):
    """A step that reads what its model was trained on."""

    trainings: tuple[Train, ...] = Field(exclude=True)
    """Its phases. The key has them through the model."""

    def stretches(self, places: Sequence[int]) -> list[Sequence[int]]:
        size = max(1, PART_TOKENS // self.model.context)
        return [places[start : start + size] for start in range(0, len(places), size)]


class FitCurvature(OnTraining):
    kind: ClassVar[str] = "curvature"

    sequences: int

    def run(self, work: Work) -> Product:
        import torch

        from mixlab.influence.ekfac import fit
        from mixlab.influence.gradients import traced

        (model, tokenizer), draw = self.load(work), torch.Generator().manual_seed(0)
        with seen_by(self.trainings, work.inputs) as seen:
            places = seen.sample(self.sequences)

            def passes() -> Iterator["Traced"]:
                for number, some in enumerate(stretches := self.stretches(places), 1):
                    work.send({"parts": f"fitting {number:,} of {len(stretches):,}"})
                    yield from traced(
                        model, [*seen.pieces(some).values()], tokenizer.opening.token, draw
                    )

            _save(fit(passes), work.folder)
        return Product(facts={"sequences": len(places)})


class Trace(OnTraining):
    kind: ClassVar[str] = "influence"

    tracing: Tracing = Tracing()
    queries: tuple[Query, ...] | int
    """Or how many of each subtask of the input `task`."""

    def _queries(self, work: Work) -> Sequence[Query]:
        if isinstance(self.queries, tuple):
            return self.queries
        return [
            Query(prompt=i.context + i.question, completion=i.answers[i.right], subtask=name)
            for name, task in load_tasks(work.inputs["task"]).items()
            for i in task.items[: self.queries]
        ]

    def _solve(self, work: Work, pieces: Sequence[Segment], folder: Path) -> Product:
        """Scores are per nat of the completion, so that queries can be compared."""
        from mixlab.influence.ekfac import Curvature, solved_queries

        (model, tokenizer), fitted = self.load(work), work.inputs.get("curvature")
        curvatures = _load(fitted, Curvature, model.embedding.device) if fitted else None
        how = self.tracing.damping, self.tracing.rank
        queries, nats = solved_queries(model, pieces, tokenizer.opening.token, curvatures, *how)
        scale = nats.clamp(min=1e-9).to(model.embedding.device)[:, None, None]
        _save({name: (left / scale, right) for name, (left, right) in queries.items()}, folder)
        return Product()

    def _score(
        self,
        inputs: Mapping[str, Stored],
        queries: Stored | Bm25,
        device: "torch.device",
        places: Sequence[int],
        folder: Path,
    ) -> Product:
        import torch

        from mixlab.influence.ekfac import Queries, influences

        torch.set_num_threads(1)  # as a part has one core, and threads change rounding
        tokenizer = self.load_tokenizer(inputs)
        with seen_by(self.trainings, inputs) as seen:
            pieces = seen.pieces(places)
            if isinstance(queries, Bm25):
                scores = queries.scores(_text(piece, tokenizer) for piece in pieces.values())
            else:
                model, solved = _decoder(inputs["model"], device), _load(queries, Queries, device)
                scores = influences(
                    model, [*pieces.values()], tokenizer.opening.token, solved
                ).numpy()
        if not np.isfinite(scores).all():
            raise MixlabError("its scores are not finite. Raise `damping`.")
        sizes = [piece.scored for piece in pieces.values()]
        tally = Tally.of(scores, [*pieces], sizes, self.tracing.top)
        (folder / "tally.json").write_text(tally.model_dump_json())
        return Product()

    def run(self, work: Work) -> Product:
        import pyarrow as pa
        import pyarrow.parquet as pq

        queries, tokenizer = self._queries(work), self.load_tokenizer(work.inputs)
        pieces = [as_piece(query, tokenizer, self.model.context) for query in queries]
        with seen_by(self.trainings, work.inputs) as seen:
            asked: Stored | Bm25
            if self.tracing.method == "bm25":
                stretches = self.stretches(seen.sample(self.tracing.fit))
                texts = (
                    _text(p, tokenizer) for some in stretches for p in seen.pieces(some).values()
                )
                asked = Bm25.of([query.prompt + query.completion for query in queries], texts)
            else:
                (asked,) = work.parts.do("queries", [partial(self._solve, work, pieces)], 0)
            places = seen.sample(self.tracing.sample)
            tally = self._tally(work, asked, places)
            documents = list(self._documents(work, seen, tally, asked))
            facts = {"sequences": len(places), "trained_sequences": len(seen)}
        pq.write_table(pa.Table.from_pylist(documents), work.folder / "documents.parquet")
        answered = [False] * len(queries)
        for row in (row for row in documents if row["score"] > 0):
            answered[row["query"]] |= occurs_in(queries[row["query"]].completion, row["text"])
        scores, shares = analyses(queries, tally, answered)
        basis = json_digest([query.model_dump() for query in queries])[:16]
        sampled = "It scored {sequences:,} of the run's {trained_sequences:,} sequences."
        notes = [sampled.format(**facts)] * (len(places) < facts["trained_sequences"])
        if any(len(own) < self.tracing.top for own in tally.top):
            notes.append(
                f"There are fewer than {self.tracing.top:,} documents, so all are in the top."
            )
        return Product(facts=facts | shares | {"basis": basis}, scores=scores, notes=notes)

    def _tally(self, work: Work, asked: Stored | Bm25, places: Sequence[int]) -> Tally:
        """Parts go to other workers' cores, unless this step has a GPU."""
        score = partial(self._score, dict(work.inputs), asked, claim_device(work))
        flops = len(places) * self.model.context * self.model.flops_per_token
        size = 0 if work.needs.gpu or isinstance(asked, Bm25) else int(flops / FLOPS_PER_BYTE)
        parts = work.parts.do(
            "scoring", [partial(score, some) for some in self.stretches(places)], size
        )

        def read(part: Stored) -> Tally:
            with part.file() as path:
                return Tally.model_validate_json(path.read_bytes())

        return reduce(partial(Tally.joined, most=self.tracing.top), map(read, parts))

    def _documents(
        self, work: Work, seen: Seen, tally: Tally, asked: Stored | Bm25
    ) -> Iterator[dict[str, Any]]:
        from mixlab.influence.ekfac import Queries, token_influences

        model, tokenizer = self.load(work)
        solved = None if isinstance(asked, Bm25) else _load(asked, Queries, model.embedding.device)

        @cache
        def ids_of(phase: int, source: int) -> Any:
            return document_ids(work.inputs[role_in(phase, f"tokens/{source}")])

        def id_of(origin: Origin) -> Any:
            return ids_of(seen.phase_of(origin.sequence)[0], origin.source)(origin.document)

        for query, top in enumerate(tally.top):
            for rank, (score, origin) in enumerate(top):
                piece, tokens = seen[origin.sequence].segments[origin.part], None
                if solved and rank < EXPLAINED:
                    each = token_influences(model, piece, tokenizer.opening.token, solved, query)
                    texts = (
                        tokenizer.decode([n], controls=True)
                        for n in piece.ids[piece.start : piece.end]
                    )
                    tokens = [{"text": t, "score": s} for t, s in zip(texts, each, strict=True)]
                yield {
                    "query": query,
                    "source": origin.source,
                    "id": id_of(origin),
                    "score": score,
                    "start": int(piece.start),
                    "end": int(piece.end),
                    "text": _text(piece, tokenizer),
                    "tokens": tokens,
                }


class SourceInfluence(Step):
    """One source's part of a trace. It is a step of its own so that no key holds a name."""

    kind: ClassVar[str] = "share"

    source: int

    def run(self, work: Work) -> Product:
        facts = work.inputs["influence"].facts
        return Product(facts={"basis": facts["basis"]}, scores=source_scores(facts, self.source))
