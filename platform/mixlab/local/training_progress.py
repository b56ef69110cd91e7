"""Follow a running study's events, to tell how far each training is and how long the rest takes."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sqlalchemy import update

from mixlab.errors import MixlabError
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import StudyRow, now
from mixlab.lineage.recorder import StudyRecorder
from mixlab.planning.plan import Plan
from mixlab.steps.attempt import Send
from mixlab.steps.evals.finetune import FineTune
from mixlab.steps.models.train import Train

RECORD_SECONDS = 2.0


class TrainingPosition(NamedTuple):
    """The latest report of a training. Its steps count those of the earlier phases too."""

    step: int
    """The number of steps that are done."""
    steps: int
    loss: float
    tokens_per_second: float
    seconds_left: float | None


class TrainingProgress:
    """The state of a plan's pretraining and fine-tuning. Any thread may call its methods."""

    def __init__(self, plan: Plan, clock: Callable[[], float] = time.monotonic) -> None:
        self._plan, self._clock, self._lock = plan, clock, threading.Lock()
        self._to_do, self.ended = self._pending_trainings(), 0
        self._positions: dict[str, TrainingPosition] = {}
        self._first: dict[str, tuple[float, int]] = {}
        self._reported: dict[str, float] = {}
        self._began: float | None = None
        # By kind of step, since a fine-tune's FLOPs are only nominal.
        self._seconds, self._flops = defaultdict[str, float](float), defaultdict[str, float](float)

    def _pending_trainings(self) -> dict[str, Train | FineTune]:
        pending = self._plan.at_most().pending
        return {n.key: n.step for n in pending if isinstance(n.step, Train | FineTune)}

    @property
    def total(self) -> int:
        """Return the number of trainings, with as many as later rounds of tuning can have."""
        return self.ended + len(self._to_do)

    def expects(self, key: str) -> bool:
        """Return whether the step is a training that has not ended."""
        return key in self._to_do

    def update(self, event: dict[str, Any]) -> None:
        with self._lock:
            if "round" in event:
                self._to_do = self._pending_trainings()
            if (key := event.get("key", "")) not in self._to_do:
                return
            if "progress" in event:
                self._advance(key, event["progress"])
            elif event.get("status", "running") != "running":
                del self._to_do[key]
                self._positions.pop(key, None)
                self.ended += 1

    def _advance(self, key: str, row: dict[str, float]) -> None:
        step, moment, done = self._to_do[key], self._clock(), int(row["step"]) + 1
        last, left = self._positions.get(key), None
        if last and done > last.step:
            self._seconds[step.kind] += moment - self._reported[key]
            self._flops[step.kind] += (done - last.step) * step.flops / step.steps
            since, then = self._first[key]
            left = (step.end - done) * (moment - since) / (done - then)
        else:  # A first report covers the start-up, or the steps before a checkpoint.
            self._first[key] = (moment, done)
        self._began = moment if self._began is None else self._began
        self._reported[key] = moment
        rate = row["tokens_per_second"]
        self._positions[key] = TrainingPosition(done, step.end, row["loss"], rate, left)

    @property
    def positions(self) -> dict[str, TrainingPosition]:
        """Return the trainings that are under way, by key."""
        with self._lock:
            return dict(self._positions)

    @property
    def seconds_left(self) -> float | None:
        """Estimate the time until the last training ends, or return None before two reports.

        The pace so far includes the runs that went side by side, and the scoring between them.
        """
        with self._lock:
            spent = sum(self._seconds.values())
            if self._began is None or not (spent and self._to_do):
                return None
            rates = {kind: self._seconds[kind] / flops for kind, flops in self._flops.items()}
            usual, to_spend = spent / sum(self._flops.values()), 0.0
            for key, step in self._to_do.items():
                steps = step.end - at.step if (at := self._positions.get(key)) else step.steps
                to_spend += steps * step.flops / step.steps * rates.get(step.kind, usual)
            elapsed = max(self._reported.values()) - self._began
            longest = max((at.seconds_left or 0 for at in self._positions.values()), default=0)
            return max(longest, to_spend * elapsed / spent)


@contextmanager
def record_progress(recorder: StudyRecorder, send: Send) -> Iterator[Send]:
    """Yield a function that passes events on to `send`, and keeps the progress in lineage.

    A thread does the writing, so that a slow or absent database never holds up training.
    """
    progress, parts = TrainingProgress(recorder.plan), dict[str, str]()
    changed, done = threading.Event(), threading.Event()

    def receive(event: dict[str, Any]) -> None:
        progress.update(event)
        if "parts" in event:
            parts[event["key"]] = event["parts"]
        elif "status" in event:
            parts.pop(event["key"], None)
        if "key" in event:
            changed.set()
        send(event)

    def write() -> None:
        while not done.wait(RECORD_SECONDS):
            if not changed.is_set():
                continue
            changed.clear()
            state = {
                "at": now().isoformat(),
                "seconds_left": progress.seconds_left,
                "trainings": {key: at._asdict() for key, at in progress.positions.items()},
                "parts": parts.copy(),
            }
            with suppress(MixlabError, OSError), transaction() as session:
                session.execute(update(StudyRow).filter_by(id=recorder.id).values(progress=state))

    threading.Thread(target=write, daemon=True).start()
    try:
        yield receive
    finally:
        done.set()
