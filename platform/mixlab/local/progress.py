"""Show a study's progress on standard error: as live bars on a terminal, or else as lines."""

import time
from datetime import timedelta
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mixlab.planning.plan import Plan
from mixlab.settings import format_count
from mixlab.steps.models.train import Train
from mixlab.train.metrics_log import MetricsRow

PLAIN_EVERY = 10  # seconds
MAX_BARS = 12


class ProgressDisplay:
    """A context manager that is called with each event of a running study, and displays it."""

    def __init__(self, plan: Plan) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False)
        self.labels = {node.key: node.label for node in plan.nodes}
        self.trainings = {n.key: n.step for n in plan.nodes if isinstance(n.step, Train)}
        self.left = {node.key: 1.0 for node in plan.pending if node.key in self.trainings}
        """The fraction of each training that remains, by key."""
        self.total = len(self.left)
        self.latest: dict[str, MetricsRow] = {}
        self.stage = ""
        self.began, self.flops_done, self.printed = 0.0, 0.0, 0.0
        self.live = Live(console=self.console, get_renderable=self._render, transient=True)

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def __call__(self, event: dict[str, Any]) -> None:
        if "stage" in event:
            self.stage = event["stage"]
            self._say(self.stage, live=False)
        elif "note" in event:
            self._say(event["note"])
        elif "progress" in event:
            self._advance(event["key"], event["progress"])
        elif "parts" in event:
            self.stage = f"{self.labels[event['key']]}: {event['parts']}"
            self._say_now_and_then(self.stage)
        elif "status" in event:
            self._step_changed(event["key"], event["status"], event["error"])

    def _say(self, line: str, *, live: bool = True) -> None:
        if live or not self.console.is_terminal:
            self.console.print(line, soft_wrap=True)

    def _step_changed(self, key: str, status: str, error: str | None) -> None:
        if status == "running":
            self.stage = self.labels[key]
            return
        if key in self.left:
            self.flops_done += self.left.pop(key) * self.trainings[key].flops * (key in self.latest)
            self.latest.pop(key, None)
        line = f"{status}: {self.labels[key]}" + (f": {error}" if error else "")
        if status != "finished" or key in self.trainings:
            self._say(line)

    def _done(self, key: str, row: MetricsRow) -> float:
        return (row["step"] + 1 - self.trainings[key].before.steps) / self.trainings[key].steps

    def _advance(self, key: str, row: MetricsRow) -> None:
        if key not in self.left:
            return
        left, now = 1 - self._done(key, row), time.monotonic()
        if key in self.latest:  # A resumed run's first report covers earlier work.
            self.flops_done += (self.left[key] - left) * self.trainings[key].flops
        self.began = self.began or now
        self.left[key], self.latest[key] = left, row
        if self.flops_done:
            self._say_now_and_then(self._summary())

    def _say_now_and_then(self, line: str) -> None:
        if time.monotonic() - self.printed >= PLAIN_EVERY:
            self.printed = time.monotonic()
            self._say(line, live=False)

    def _summary(self) -> str:
        parts = [f"{self.total - len(self.left)}/{self.total} trained"]
        if rate := sum(row["tokens_per_second"] for row in list(self.latest.values())):
            parts.append(f"{format_count(rate)} tokens/s")
        if self.flops_done > 0 and self.left:
            to_do = sum(part * self.trainings[key].flops for key, part in list(self.left.items()))
            seconds = to_do / self.flops_done * (time.monotonic() - self.began)
            parts.append(f"about {timedelta(seconds=round(seconds))} left")
        return ", ".join(parts)

    def _render(self) -> RenderableType:
        bars = Table.grid(padding=(0, 2))
        for key, row in list(self.latest.items())[:MAX_BARS]:
            bars.add_row(
                Text(self.labels[key].removeprefix("train "), no_wrap=True),
                ProgressBar(1, self._done(key, row), width=16),
                f"loss {row['loss']:.3f}",
                f"{format_count(row['tokens_per_second'])}/s",
            )
        heading = self._summary() if self.latest else self.stage
        return Group(bars, Text(heading, style="bold"))
