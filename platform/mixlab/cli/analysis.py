"""The commands that analyse scores: `compare`, `suggest`, `table` and `report`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mixlab import library
from mixlab.cli import views
from mixlab.cli.options import Json, option, parse_options, show, yaml_value
from mixlab.cli.studies.suggestion_view import print_suggestion
from mixlab.data.reading.numeric_table import name_key
from mixlab.errors import InputError, MixlabError
from mixlab.outputs import replace_export, require_new, write_new

app = typer.Typer()

Decimal = Annotated[
    Literal[".", ","] | None, option("The decimal mark, for a table in which no number settles it.")
]
StudyRecord = Annotated[str, typer.Argument(help="A study's name, id or file.")]
Metrics = Annotated[
    list[str] | None,
    option("A metric to show, or a pattern such as 'bpb/*' (default: those of the findings)."),
]
Arms = Annotated[list[str] | None, option("An arm to show, or a pattern (default: all).")]
Labels = Annotated[
    list[str] | None, option("The text to show for an arm or a metric.", metavar="NAME=TEXT")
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
    metric: Annotated[
        list[str],
        option(
            "A metric to improve, or a part of its name. Repeat it for a weighted mean.",
            metavar="METRIC[=WEIGHT]",
        ),
    ],
    name: Annotated[str | None, typer.Argument(help="A study that has been run.")] = None,
    at_most: Annotated[
        list[str] | None,
        option(
            "A metric's upper limit, such as 2.5, present or present+2%.", metavar="METRIC=LIMIT"
        ),
    ] = None,
    at_least: Annotated[
        list[str] | None,
        option("A metric's lower limit, such as 0.4 or present-0.01.", metavar="METRIC=LIMIT"),
    ] = None,
    present: Annotated[
        list[str] | None,
        option("A share of the mixture to beat (default: the study's).", metavar="SOURCE=SHARE"),
    ] = None,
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
    """Fit scores to the mixtures that were tried, and propose the best within any limits."""
    from mixlab.report.suggestion import SuggestionGoal, suggest_from_study, suggest_from_tables

    given: dict[str, Any]
    given = {"metric": metric, "maximize": maximize, "tokens": tokens, "max_epochs": max_epochs}
    given |= {"predict": predict, "decimal": decimal}
    given |= {"at_most": _pairs(at_most, "--at-most"), "at_least": _pairs(at_least, "--at-least")}
    given |= {"present": _pairs(present, "--present")}
    goal = parse_options(SuggestionGoal, given | {"available": _pairs(available, "--available")})
    if write:
        require_new(write, "--write")
    if name and not (mixtures or losses):
        with (results := library.results(name)).open_record():
            found = suggest_from_study(results.id, goal)
    elif mixtures and losses and not name:
        found = suggest_from_tables(mixtures, losses, goal)
    else:
        raise InputError("Name a study, or else give both --mixtures and --losses.")
    if write:
        write_new(write, found.study)
    show(found.model_dump(mode="json"), as_json, lambda: print_suggestion(found, write))


@app.command()
def table(
    name: StudyRecord,
    metric: Metrics = None,
    arm: Arms = None,
    label: Labels = None,
    higher: Annotated[list[str] | None, option("A metric for which higher is better.")] = None,
    lower: Annotated[list[str] | None, option("A metric for which lower is better.")] = None,
    error: Annotated[
        Literal["ci", "sd", "se", "none"],
        option("What follows ±: a 95% interval, the standard deviation or the standard error."),
    ] = "ci",
    differences: Annotated[
        bool, option("Show each arm's paired difference from its baseline.", "--differences")
    ] = False,
    digits: Annotated[int | None, option("The number of decimals (default: as needed).")] = None,
    percent: Annotated[bool, option("Show accuracies in per cent.", "--percent")] = False,
    form: Annotated[
        Literal["text", "latex", "markdown", "csv"], option("The format to print.", "--format")
    ] = "text",
    caption: Annotated[str | None, option("A caption, which makes the LaTeX a `table`.")] = None,
    escape: Annotated[
        bool, option("Escape the labels and the caption, or take them to be LaTeX.")
    ] = True,
    export: Annotated[
        Path | None, option("A folder to write table.tex, table.md and table.csv to.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a paper's table: arms by metrics, with means, intervals and the best marked."""
    from mixlab.lineage.results import read_scores
    from mixlab.report.paper.means import TableOptions, arm_table
    from mixlab.report.paper.selection import parse_labels, select

    if (caption is not None or not escape) and not (form == "latex" or export or as_json):
        raise InputError("--caption and --no-escape are for LaTeX. Add --format latex or --export.")
    with (found := library.results(name)).open_record():
        study = read_scores(found.id)
    selection = select(study, metric, arm, parse_labels(label or (), study))
    options = TableOptions(higher, lower, error, differences, digits, percent)
    made = arm_table(found, study, selection, options)
    texts = {"latex": made.to_latex(caption, escape=escape)}
    texts |= {"markdown": made.to_markdown(), "csv": made.to_csv()}
    files = dict(zip(("table.tex", "table.md", "table.csv"), texts.values(), strict=True))
    if export:
        replace_export(export, files, lambda _: False)
    written = [str(export / file) for file in files] if export else []

    def view() -> None:
        if form != "text":
            print(texts[form], end="")
            return
        plain = made.to_table()
        notes = map(views.printable, made.notes)
        views.say(views.text_table(plain.columns, plain.texts), "", *notes, *written)

    show(made.model_dump(mode="json") | texts | {"files": written}, as_json, view)


@app.command()
def report(
    name: StudyRecord,
    folder: Annotated[
        Path,
        typer.Argument(help="The folder to write. Only an earlier export's files are replaced."),
    ],
    metric: Metrics = None,
    arm: Arms = None,
    label: Labels = None,
    as_json: Json = False,
) -> None:
    """Export a study's report, its tables as CSV, Markdown and LaTeX, and its figures as PDF."""
    from mixlab.lineage.results import read_scores
    from mixlab.report.paper.files import export_study
    from mixlab.report.paper.selection import parse_labels, select

    found = library.results(name)
    if found.report is None or found.status in ("queued", "running"):
        raise MixlabError(
            f"{found.name} is {found.status} and has no report. `mixlab run` ends with one."
        )
    page = Path(found.report).read_text(encoding="utf-8")
    with found.open_record():
        study = read_scores(found.id)
        selection = select(study, metric, arm, parse_labels(label or (), study))
        files = export_study(folder, found, study, selection, page)
    show({"files": files}, as_json, lambda: views.say(*files))
