"""The commands that analyse scores: `compare`, `suggest` and `report`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mixlab.cli import views
from mixlab.cli.options import Json, find_results, option, parse_options, show, yaml_value
from mixlab.data.reading.numeric_table import name_key
from mixlab.errors import InputError, MixlabError
from mixlab.outputs import require_new, write_new

app = typer.Typer()

Decimal = Annotated[
    Literal[".", ","] | None, option("The decimal mark, for a table in which no number settles it.")
]


def _pairs(given: list[str] | None, flag: str) -> dict[str, Any]:
    pairs = [text.rpartition("=") for text in given or ()]
    keys = [name_key(name) for name, _, _ in pairs]
    for name, _, value in pairs:
        if not (name and value):
            raise InputError(f"{flag} takes NAME=NUMBER, and got '{name or value}'.")
        if keys.count(name_key(name)) > 1:
            raise InputError(f"{flag} names {name} twice. Keep one.")
    return {name: yaml_value(value, flag) for name, _, value in pairs}


@app.command()
def compare(
    table: Annotated[Path, typer.Argument(help="A CSV or TSV of arm, seed and then metrics.")],
    baseline: Annotated[str | None, option("The baseline arm (default: first).")] = None,
    setting: Annotated[
        list[str] | None, option("A column that is a setting, for slopes and grids.")
    ] = None,
    chance: Annotated[
        list[str] | None, option("The score of random guessing.", metavar="METRIC=LEVEL")
    ] = None,
    primary: Annotated[
        list[str] | None, option("A metric to draw findings from (default: all).")
    ] = None,
    pooled: Annotated[
        bool, option("Pool the noise between seeds over the arms.", "--pooled")
    ] = False,
    within: Annotated[
        list[str] | None,
        option("The margin within which arms count as the same.", metavar="METRIC=MARGIN"),
    ] = None,
    decimal: Decimal = None,
    export: Annotated[Path | None, option("A folder to write the tables to.")] = None,
    as_json: Json = False,
) -> None:
    """Compute a study's effects and intervals from any table of scores."""
    from mixlab.analysis.score_table import compare_table
    from mixlab.analysis.verdicts import Analysis
    from mixlab.report.export import export_results
    from mixlab.report.result_tables import comparison_tables

    levels = _pairs(chance, "--chance")
    for name in (name for name, level in levels.items() if type(level) not in (int, float)):
        raise InputError(f"--chance: the level of {name} is not a number. Write one such as 0.25.")
    margins = _pairs(within, "--within")
    for name, margin in margins.items():
        if type(margin) not in (int, float) or not 0 < margin <= sys.float_info.max:
            raise InputError(
                f"--within: the margin of {name} is not a number above 0. Write one such as 0.05."
            )
    analysis = Analysis(variance="pooled" if pooled else "paired", within=margins)
    found = compare_table(table, baseline, setting or (), levels, primary or (), decimal, analysis)
    if export:
        export_results(export, comparison_tables(found))
    show(found.model_dump(mode="json"), as_json, lambda: views.print_comparison(found))


@app.command()
def suggest(
    metric: Annotated[str, option("The metric to improve, or a part of its name.")],
    name: Annotated[str | None, typer.Argument(help="A study that has been run.")] = None,
    mixtures: Annotated[Path | None, option("A table of shares, in place of NAME.")] = None,
    losses: Annotated[Path | None, option("The scores of the --mixtures runs.")] = None,
    predict: Annotated[Path | None, option("A table of more mixtures to predict.")] = None,
    maximize: Annotated[
        bool | None,
        option("Which way is better, if the name does not say.", "--maximize/--minimize"),
    ] = None,
    tokens: Annotated[str | None, option("The token budget (default: the study's).")] = None,
    max_epochs: Annotated[
        float | None, option("The most epochs of a source (default: the study's, or 4).")
    ] = None,
    available: Annotated[
        list[str] | None, option("The number of tokens in a source.", metavar="SOURCE=TOKENS")
    ] = None,
    decimal: Decimal = None,
    write: Annotated[
        Path | None, option("A new file for the study that would confirm the proposal.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fit a score to the mixtures that were tried, and propose the best."""
    from mixlab.report.suggestion import SuggestionGoal, suggest_from_study, suggest_from_tables

    given: dict[str, Any]
    given = {"metric": metric, "maximize": maximize, "tokens": tokens, "max_epochs": max_epochs}
    given |= {"predict": predict, "decimal": decimal}
    goal = parse_options(SuggestionGoal, given | {"available": _pairs(available, "--available")})
    if write:
        require_new(write, "--write")
    if name and not (mixtures or losses):
        found = suggest_from_study(find_results(name).id, goal)
    elif mixtures and losses and not name:
        found = suggest_from_tables(mixtures, losses, goal)
    else:
        raise InputError("Name a study, or else give both --mixtures and --losses.")
    if write:
        write_new(write, found.study)
    show(found.model_dump(mode="json"), as_json, lambda: views.print_suggestion(found, write))


@app.command()
def report(
    name: Annotated[str, typer.Argument(help="A study's name, id or file.")],
    folder: Annotated[
        Path,
        typer.Argument(help="The folder to write. Only an earlier export's files are replaced."),
    ],
    as_json: Json = False,
) -> None:
    """Export a study's report, its tables as CSV, Markdown and LaTeX, and its figures as SVG."""
    from mixlab.report.export import export_results
    from mixlab.report.history_tables import history_tables
    from mixlab.report.result_tables import comparison_tables, run_table

    found = find_results(name)
    if found.report is None or found.status in ("queued", "running"):
        raise MixlabError(
            f"{found.name} is {found.status} and has no report. `mixlab run` ends with one."
        )
    tables = comparison_tables(found) | {"runs": run_table(found)} | history_tables(found.id)
    files = export_results(folder, tables, Path(found.report).read_text(encoding="utf-8"))
    show({"files": files}, as_json, lambda: views.say(*files))
