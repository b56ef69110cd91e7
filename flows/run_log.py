"""Write each step's outcome, the training progress and all notes to the flow run's Prefect log."""

import logging
import threading
import time
from contextlib import suppress
from datetime import timedelta

from prefect.client.schemas.actions import LogCreate

from mixlab.errors import UnavailableError
from mixlab.flows.execution import Progress
from mixlab.flows.flow_runs import log_line, write_log
from mixlab.planning.plan import Plan
from mixlab.settings import format_count
from mixlab.steps.evals.finetune import FineTune
from mixlab.steps.models.train import Train

PROGRESS_SECONDS = 30
MAX_UNSENT = 1000
_FINAL_STATE = "Finished in state"


class RunLog:
    """Turns a study's events into log lines, and sends them to Prefect in batches."""

    def __init__(self, plan: Plan, flow_run: str) -> None:
        self.plan, self.flow_run = plan, flow_run
        self._unsent: list[LogCreate] = []
        self._started: dict[str, float] = {}
        self._progress_due: dict[str, float] = {}
        self._sending = threading.Lock()
        # Prefect would log each task's final state, which its page shows anyway.
        for name in ("prefect.task_runs", "prefect.flow_runs"):
            logging.getLogger(name).addFilter(lambda r: not str(r.msg).startswith(_FINAL_STATE))

    def write(self, message: str, level: int = logging.INFO) -> None:
        if len(self._unsent) < MAX_UNSENT:
            self._unsent.append(log_line(self.flow_run, message, level))

    def flush(self) -> None:
        """Send the buffered lines. If Prefect is down, they are kept for the next call."""
        with self._sending, suppress(UnavailableError):
            if lines := self._unsent[:]:
                write_log(lines)
                del self._unsent[: len(lines)]

    def add_event(self, event: Progress) -> None:
        if "note" in event:
            self.write(event["note"], logging.WARNING)
        elif "round" in event:
            self.write(event["stage"])
        elif "status" in event:
            self._step_changed(event["key"], event["status"], event["error"])
        elif "progress" in event or "parts" in event:
            key, now = event["key"], time.monotonic()
            if now >= self._progress_due.get(key, 0):
                self._progress_due[key] = now + PROGRESS_SECONDS
                progress = event.get("parts") or self._progress(event)
                self.write(f"{self.plan.by_key[key].label}: {progress}")

    def _progress(self, event: Progress) -> str:
        row, step = event["progress"], self.plan.by_key[event["key"]].step
        steps = f" of {step.end:,}" if isinstance(step, Train | FineTune) else ""
        rate = format_count(row["tokens_per_second"])
        return f"step {row['step'] + 1:,.0f}{steps}, loss {row['loss']:.3f}, {rate} tokens/s"

    def _step_changed(self, key: str, status: str, error: str | None) -> None:
        label, artifact = self.plan.by_key[key].label, self.plan.artifacts.get(key)
        if status == "running":
            self._started[key] = time.monotonic()
        elif artifact is None:
            self.write(f"{label} failed: {error}", logging.ERROR)
        elif artifact.diverged:
            self.write(f"{label} diverged: {artifact.diverged}", logging.WARNING)
        else:
            took = timedelta(seconds=round(time.monotonic() - self._started[key]))
            scores = [f"{name} {value:.4f}" for name, value in artifact.scores.items()]
            self.write(", ".join([f"{label} finished in {took}", *scores[:5]]))
