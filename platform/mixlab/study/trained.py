"""What can be had of a run that has been trained: its model, and any step's documents."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from mixlab.errors import InputError, MixlabError
from mixlab.steps.tokenizer import load_tokenizer
from mixlab.steps.train import Train, is_of_the_model, last_checkpoint, tokens_role
from mixlab.store.artifacts import Artifact, Artifacts, Opened
from mixlab.store.database import transaction
from mixlab.store.lineage import as_artifact, inputs_of
from mixlab.store.tables import ArtifactRow, RunRow, StepRow
from mixlab.study.tracing import find_run


def _stored(made: ArtifactRow | None, what: str) -> Artifact:
    if made is None:
        raise MixlabError(f"The run's {what} has not been made. Run its study to make it.")
    return as_artifact(made)


def _training(session: Session, run: RunRow) -> tuple[Train, list[dict[str, Artifact]]]:
    """The run's training step, and each of its sources' `tokens`, `documents` and `tokenizer`."""
    step = session.get_one(StepRow, run.steps[0].step_key)
    training = Train.model_validate(step.settings)
    inputs = inputs_of(session, step, run.steps[0].artifact)
    sources = []
    for number in range(len(training.quotas)):
        tokenize, tokens = inputs[tokens_role(number)]
        behind = {role: made for role, (_, made) in inputs_of(session, tokenize, tokens).items()}
        sources.append(
            {r: _stored(made, "data") for r, made in {**behind, "tokens": tokens}.items()}
        )
    return training, sources


@contextmanager
def model_of(run_id: str) -> Iterator[tuple[Path, Opened]]:
    """The folder of a run's last checkpoint, and its tokenizer."""
    with transaction(write=False) as session:
        run = find_run(session, run_id)
        trained = _stored(run.steps[0].artifact, "model")
        tokenizer = _training(session, run)[1][0]["tokenizer"]
    store = Artifacts()
    with store.opened(trained, is_of_the_model) as model, store.opened(tokenizer) as vocabulary:
        if (checkpoint := last_checkpoint(model)) is None:
            raise MixlabError(f"The run {run.name} diverged before its first checkpoint.")
        yield checkpoint, vocabulary


def batch_of(run_id: str, step: int) -> dict[str, Any]:
    """The sequences of one training step, with the documents that each was cut from."""
    from mixlab.data.documents import stored_column

    with transaction(write=False) as session:
        run = find_run(session, run_id)
        training, stored = _training(session, run)
    with ExitStack() as stack:
        sources = [
            {role: stack.enter_context(Artifacts().opened(made)) for role, made in source.items()}
            for source in stored
        ]
        batches = training.batches({tokens_role(i): s["tokens"] for i, s in enumerate(sources)})
        try:
            batch = batches.at(step)
        except IndexError as error:
            raise InputError(str(error)) from None
        tokenizer = load_tokenizer(sources[0]["tokenizer"])
        ids = [stored_column(source["documents"].folder, "train", "id") for source in sources]
    sequences = [
        {
            "source": run.trained_on[source],
            "documents": [
                {
                    "id": ids[source][number].as_py(),
                    "start": start,
                    "end": end,
                    "text": tokenizer.decode(tokens[start:end]),
                }
                for number, tokens, start, end in segments
            ],
        }
        for source, segments in batch
    ]
    return {"run": run.id, "name": run.name, "step": step, "sequences": sequences}
