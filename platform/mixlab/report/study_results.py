"""Defines the results that the Python API returns, with their tables, frames and figures."""

import html
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from pydantic import PrivateAttr

from mixlab.analysis.effects import Effect
from mixlab.analysis.results import Results
from mixlab.errors import InputError
from mixlab.lineage.overview.records import Records
from mixlab.lineage.results import read_scores
from mixlab.report import frames
from mixlab.report.export import escape_controls
from mixlab.report.paper.arm_table import ArmTable, ErrorBar
from mixlab.report.paper.means import TableOptions, arm_table
from mixlab.report.paper.selection import Names, select

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_SHOWN = 20
"""The most arms, metrics, findings or notes in a notebook's view."""


def _html_list(sentences: list[str]) -> str:
    more = [f"There are {len(sentences) - MAX_SHOWN:,} more."] * (len(sentences) > MAX_SHOWN)
    texts = (html.escape(escape_controls(text)) for text in sentences[:MAX_SHOWN] + more)
    return f"<ul>{''.join(f'<li>{text}</li>' for text in texts)}</ul>" * bool(sentences)


class StudyResults(Results):
    """A revision's results. The methods read what else they need from its home or its server."""

    _records: Records = PrivateAttr(default_factory=Records)

    @classmethod
    def of(cls, results: Results, records: Records | None = None) -> "StudyResults":
        made = cls.model_construct(**dict(results))
        made._records = records or made._records
        return made

    def open_record(self) -> AbstractContextManager[None]:
        """Let the block read this study's lineage, curves and items, wherever they are."""
        return self._records.open_study(self.id)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per run, with the overridden settings, its size, time and metrics."""
        with self.open_record():
            return frames.runs_frame(self)

    def settings_frame(self) -> "pd.DataFrame":
        """Return one row per arm, with every setting under its dotted path."""
        with self.open_record():
            return frames.settings_frame(self)

    def scores_frame(self) -> "pd.DataFrame":
        """Return one row for each run, metric and scored checkpoint."""
        with self.open_record():
            return frames.scores_frame(self)

    def curves_frame(self) -> "pd.DataFrame":
        """Return one row for each run and training step, with all that the step logged."""
        with self.open_record():
            return frames.curves_frame(self)

    def items_frame(self, evaluation: str | None = None) -> "pd.DataFrame":
        """Return one row for each run and item or held-out document, of one evaluation or all."""
        with self.open_record():
            return frames.items_frame(self, evaluation)

    def trials_frame(self) -> "pd.DataFrame":
        """Return one row for each arm and trial of its tuning, from best to worst."""
        return frames.trials_frame(self)

    def effects_frame(self) -> "pd.DataFrame":
        """Return one row per metric and arm."""
        import pandas as pd

        columns = [name for name in Effect.model_fields if name != "differences"]
        return pd.DataFrame([dict(effect) for effect in self.effects], columns=columns)

    def table(
        self,
        metrics: Names = None,
        *,
        arms: Names = None,
        labels: Mapping[str, str] | None = None,
        higher: Names = None,
        lower: Names = None,
        error: ErrorBar = "ci",
        differences: bool = False,
        digits: int | None = None,
        percent: bool = False,
    ) -> ArmTable:
        """Return a paper's table of arms by metrics. The options are those of `mixlab table`."""
        with self.open_record():
            study = read_scores(self.id)
        options = TableOptions(higher, lower, error, differences, digits, percent)
        return arm_table(self, study, select(study, metrics, arms, labels), options)

    def figures(
        self, metrics: Names = None, *, arms: Names = None, labels: Mapping[str, str] | None = None
    ) -> "dict[str, Figure]":
        """Return the figures that `mixlab report` exports, by the names of their files."""
        from mixlab.report.figures import draw_figures

        with self.open_record():
            study = read_scores(self.id)
            return {**draw_figures(self, study, select(study, metrics, arms, labels)).by_name()}

    def _repr_html_(self) -> str:
        title = html.escape(escape_controls(repr(self)[1:-1]))
        parts = [f"<p><b>{title}</b></p>", _html_list(self.findings)]
        with self.open_record(), suppress(InputError):  # A study has no table until it has scores.
            study = read_scores(self.id)
            every = select(study)
            few = every._replace(arms=every.arms[:MAX_SHOWN], metrics=every.metrics[:MAX_SHOWN])
            parts.append(arm_table(self, study, few, TableOptions())._repr_html_())
            parts.append("<p>This is only a part of <code>table()</code>.</p>" * (few != every))
        return "".join([*parts, _html_list(self.notes)])
