"""Show a study's progress on standard error: as live bars on a terminal, or else as lines."""

import time
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mixlab.local.training_progress import TrainingProgress
from mixlab.planning.cost.durations import format_duration
from mixlab.planning.plan import Plan
from mixlab.settings import format_count

PLAIN_EVERY = 10  # seconds
MAX_BARS = 12


class ProgressDisplay:
    """A context manager that is called with each event of a running study, and displays it."""

    def __init__(self, plan: Plan) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.plan, self.progress = plan, TrainingProgress(plan)
        self.stage = ""
        self.due = {"parts": 0.0, "progress": 0.0}
        """When each kind of event is next printed as a line. Neither may crowd the other out."""
        self.live = Live(console=self.console, get_renderable=self._render, transient=True)

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def __call__(self, event: dict[str, Any]) -> None:
        if "status" in event:  # The line needs the position that the update forgets.
            self._step_changed(event["key"], event["status"], event["error"])
        self.progress.update(event)
        if "stage" in event:
            self.stage = event["stage"]
            self._say(self.stage, live=False)
        elif "note" in event:
            self._say(event["note"])
        elif "progress" in event and self._is_due("progress"):
            for key, at in list(self.progress.positions.items())[:MAX_BARS]:
                line = f"{self._label(key)}: step {at.step:,} of {at.steps:,}, loss {at.loss:.3f}"
                self._say(line, live=False)
            self._say(self._summary(), live=False)
        elif "parts" in event:
            self.stage = f"{self._label(event['key'])}: {event['parts']}"
            if self._is_due("parts"):
                self._say(self.stage, live=False)

    def _label(self, key: str) -> str:
        return self.plan.by_key[key].label

    def _say(self, line: str, *, live: bool = True) -> None:
        if live or not self.console.is_terminal:
            self.console.print(line, soft_wrap=True)

    def _is_due(self, kind: str) -> bool:
        if due := time.monotonic() >= self.due[kind]:
            self.due[kind] = time.monotonic() + PLAIN_EVERY
        return due

    def _step_changed(self, key: str, status: str, error: str | None) -> None:
        line, at = f"{status}: {self._label(key)}", self.progress.positions.get(key)
        if status == "running":
            self.stage = self._label(key)
        elif error:
            self._say(f"{line}: {error}")
        elif at:
            self._say(f"{line}, loss {at.loss:.3f} at step {at.step:,}")
        elif status != "finished" or self.progress.expects(key):
            self._say(line)

    def _summary(self) -> str:
        progress = self.progress
        parts = [f"{progress.ended}/{progress.total} trained"]
        if rate := sum(at.tokens_per_second for at in progress.positions.values()):
            parts.append(f"{format_count(rate)} tokens/s")
        if (seconds := progress.seconds_left) is not None:
            parts.append(f"about {format_duration(seconds)} left")
        return ", ".join(parts)

    def _render(self) -> RenderableType:
        bars, positions = Table.grid(padding=(0, 2)), self.progress.positions
        for key, at in list(positions.items())[:MAX_BARS]:
            bars.add_row(
                Text(self._label(key).removeprefix("train "), no_wrap=True),
                ProgressBar(at.steps, at.step, width=16),
                f"loss {at.loss:.3f}",
                f"{format_count(at.tokens_per_second)}/s",
            )
        return Group(bars, Text(self._summary() if positions else self.stage, style="bold"))
