"""Traces one completion here and now. Its steps are cached as a study's are, and not recorded."""

from typing import Any

from mixlab.cluster.parallel_map import usable_cores
from mixlab.cluster.resources import Resources
from mixlab.data.tokenizers.conventions import Opening
from mixlab.influence.settings import InfluenceSettings, Query
from mixlab.lineage.db.locks import lock, step_lock
from mixlab.lineage.trained_runs import training_history
from mixlab.planning.conventions import opening_departure
from mixlab.steps.attempt import Attempt, Send
from mixlab.steps.data.tokenizer import load_tokenizer
from mixlab.steps.evals.influence import FitCurvature, TraceInfluence, encode_query
from mixlab.steps.step import Step, step_key
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore
from mixlab.train.compute import Compute


def _made(
    step: Step, inputs: dict[str, ArtifactHandle], needs: Resources, send: Send
) -> ArtifactHandle:
    given, store = {role: each.artifact for role, each in inputs.items()}, ArtifactStore()
    key = step_key(step, {role: made.location.split("/")[1] for role, made in given.items()})
    attempt = Attempt(step, key, given, store, Compute(), needs)
    with lock(step_lock(key)):
        return ArtifactHandle(store, attempt.ensure(lambda it: it(send), lambda note: None))


def trace_completion(
    run_id: str, phase: str | None, query: Query, tracing: InfluenceSettings, send: Send
) -> dict[str, Any]:
    """What `mixlab influence --json` prints."""
    import pyarrow.parquet as pq
    import torch

    trainings, inputs, sources, conventions = training_history(run_id, phase)
    model = trainings[-1].model
    tokenizer = load_tokenizer(inputs["tokenizer"]).with_conventions(conventions)
    encode_query(query, tokenizer, model.context)  # refused before the fit
    on: dict[str, Any] = {"trainings": trainings, "model": model, "conventions": conventions}
    needs = Resources(1, usable_cores(), float(torch.cuda.is_available()))
    if tracing.method == "ekfac":
        fitting = FitCurvature(**on, sequences=tracing.fit)
        inputs = inputs | {"curvature": _made(fitting, inputs, needs, send)}
    departures = opening_departure(tokenizer.opening, Opening(tokenizer.eos, always=True))
    step = TraceInfluence(**on, departures=departures, tracing=tracing, queries=(query,))
    with (traced := _made(step, inputs, needs, send)).open_file() as path:
        rows = pq.read_table(path).drop_columns("query").to_pylist()
    return {
        "documents": [row | {"source": sources[row["source"]]} for row in rows],
        "settings": tracing.model_dump(),
        **{name: traced.facts[name] for name in ("sequences", "trained_sequences")},
        "notes": traced.artifact.notes,
    }
