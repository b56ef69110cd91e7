"""EK-FAC against kronfluence: the same model, texts and settings, from fitting to scores."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import Row, in_turns, install_peer, main, say
from torch.nn import functional

import mixlab
from mixlab.data.rows import Segment, fill_rows
from mixlab.data.sources.locations import find_files
from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.exchange.export import export_model
from mixlab.influence.ekfac import fit, influences, precondition_queries
from mixlab.influence.gradients import per_sample_gradients
from mixlab.influence.settings import InfluenceSettings
from mixlab.local.in_process import execute_plan
from mixlab.model.decoder import Decoder
from mixlab.model.weights import load_decoder
from mixlab.steps.models.train import open_checkpoint
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore

PEERS = ("kronfluence==1.0.1", "accelerate", "einops", "einconv", "opt-einsum")
TEXTS, LENGTH, QUERIES, EOS = 1000, 128, 16, 256
STUDY = {
    "sources": {"text": "builtin:prose"},
    "mixture": {"shares": {"text": 1}, "tokens": "300k"},
    "model": {"size": "tiny", "context": LENGTH},
    "train": {"batch": 8, "optimizer": "muon"},
    "evals": [{"task": "bpb", "max_bytes": 1000}],
}


def trained() -> Decoder:
    say("Training a small model")
    execute_plan(plan := mixlab.plan(STUDY))
    with open_checkpoint(
        ArtifactHandle(ArtifactStore(), plan.artifacts[plan.runs[0].train.key])
    ) as folder:
        return load_decoder(folder, torch.device("cpu"))


def peer_scores(folder: Path, texts: list[Segment], queries: list[Segment], batch: int) -> Any:
    from kronfluence import Analyzer, ScoreArguments, Task, prepare_model

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")

    class Loss(Task):  # type: ignore[misc]
        def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
            logits, targets = model(batch[0]).logits.flatten(0, 1), batch[1].flatten()
            if sample:
                targets = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
            return functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")

        def compute_measurement(self, batch: Any, model: Any) -> Any:
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self) -> list[str]:
            return [
                name
                for name, _ in model.named_modules()
                if name.endswith("_proj") and ".mlp." in name
            ]

    def dataset(pieces: list[Segment]) -> Any:
        rows = fill_rows([[piece] for piece in pieces], pieces[0].end, EOS)
        return torch.utils.data.TensorDataset(*map(torch.from_numpy, rows[:2]))

    task, name = Loss(), uuid.uuid4().hex
    analyzer = Analyzer(
        name, prepare_model(model, task), task, True, disable_tqdm=True, output_dir=folder
    )
    analyzer.fit_all_factors("f", dataset(texts), batch)
    settings = ScoreArguments(damping_factor=None, query_gradient_low_rank=InfluenceSettings().rank)
    analyzer.compute_pairwise_scores(
        "s", "f", dataset(queries), dataset(texts), QUERIES, batch, score_args=settings
    )
    return analyzer.load_pairwise_scores("s")["all_modules"].T


def compared() -> Iterator[Row]:
    for requirement in PEERS:  # kronfluence's torchvision does not import beside a CPU's torch
        install_peer(requirement, "--no-deps")
    files = find_files("builtin:prose", Path())[-30:]
    ids = np.frombuffer(b"".join(file.path.open("rb").read() for file in files), np.uint8)
    rows = ids[: (TEXTS + QUERIES) * LENGTH].reshape(-1, LENGTH).astype(np.int64)
    texts = [Segment(0, row, 0, LENGTH) for row in rows[:TEXTS]]
    queries = [Segment(0, row, 0, 64, 48) for row in rows[TEXTS:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MIXLAB_HOME"], folder, threads = scratch, Path(scratch), torch.get_num_threads()
        export_model(model := trained(), Bytes().load(folder), folder / "model")
        torch.set_num_threads(threads)
        found: dict[str, Any] = {}

        def ours() -> None:
            draw, how = torch.Generator().manual_seed(0), InfluenceSettings()
            curvatures = fit(lambda: per_sample_gradients(model, texts, EOS, draw))
            solved, _ = precondition_queries(model, queries, EOS, curvatures, how.damping, how.rank)
            found["mixlab"] = influences(model, texts, EOS, solved)

        def theirs(batch: int) -> None:
            found["peer"] = peer_scores(folder, texts, queries, batch)

        batches = {f"batch {size}": partial(theirs, size) for size in (16, 64)}
        seconds = in_turns({"mixlab": ours, **batches}, 3, warm_up=0)
    each = [
        np.corrcoef(a, b)[0, 1] for a, b in zip(found["mixlab"].T, found["peer"].T, strict=True)
    ]
    yield Row("agreement", "kronfluence", min(each), 0.95, f"the least of {QUERIES} correlations")
    best = min(batches, key=seconds.__getitem__)
    detail = f"{seconds['mixlab']:.1f} s against {seconds[best]:.1f} s at {best}"
    yield Row("ekfac", "kronfluence", seconds[best] / seconds["mixlab"], 1, detail)


if __name__ == "__main__":
    main({("ekfac", "agreement"): compared})
