"""The command `mixlab scaling`, which fits laws to a ladder or a table and predicts larger runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixlab import library
from mixlab.cli import views
from mixlab.cli.analysis import Decimal
from mixlab.cli.options import Json, option, show
from mixlab.errors import InputError, NotFoundError

if TYPE_CHECKING:
    from mixlab.analysis.scaling.forecast import Scaling, ScalingRuns

app = typer.Typer()

STUDY_ENDINGS = (".yaml", ".yml", ".json")
BUDGETS = (1e7, 1e32)  # FLOPs


def _read_runs(source: str, metric: str | None, decimal: str | None) -> "ScalingRuns":
    """Read a table if `source` is a file that is no study, and otherwise a recorded ladder."""
    from mixlab.analysis.scaling.run_table import read_run_table

    path = Path(source)
    if path.suffix.lower() not in STUDY_ENDINGS and path.exists() and not path.is_dir():
        return read_run_table(path, metric, decimal)
    from mixlab.lineage.ladder_runs import read_ladder_runs

    try:
        with (found := library.results(source)).open_record():
            return read_ladder_runs(found.id, metric)
    except NotFoundError as error:
        raise NotFoundError(f"There is no table {source}. {error}") from None


def _print_scaling(found: "Scaling", files: list[str]) -> None:
    from mixlab.report.scaling_tables import scaling_tables

    for table in (each for each in scaling_tables(found, readable=True).values() if each.rows):
        table = table.without_blanks()
        shown = views.text_table(table.columns, table.texts)
        views.say(f"{views.printable(table.title)}\n", shown, "")
    views.say(*map(views.printable, found.notes))
    views.say(*files or ["`--export DIR` draws the laws and saves these tables."])


@app.command()
def scaling(
    source: Annotated[
        str,
        typer.Argument(
            metavar="NAME|TABLE",
            help="A ladder that has been run, or a CSV of arm, parameters, tokens and metrics.",
        ),
    ],
    metric: Annotated[str | None, option("The loss to fit (default: the first).")] = None,
    predict: Annotated[
        Path | None, option("A table of runs to predict: parameters, tokens and perhaps arm.")
    ] = None,
    budget: Annotated[
        list[float] | None, option("A budget to find the best size for.", metavar="FLOPS")
    ] = None,
    decimal: Decimal = None,
    export: Annotated[Path | None, option("A folder to write the plot and the tables to.")] = None,
    as_json: Json = False,
) -> None:
    """Fit a scaling law to each arm, predict larger runs, and find the best size for a budget."""
    from mixlab.analysis.scaling.forecast import forecast
    from mixlab.analysis.scaling.run_table import read_asked_runs

    for flops in (flops for flops in budget or () if not BUDGETS[0] <= flops <= BUDGETS[1]):
        raise InputError(f"--budget takes FLOPs such as 1e21, and got {flops:g}.")
    runs = _read_runs(source, metric, decimal)
    asked = read_asked_runs(predict, runs.arms, decimal) if predict else []
    (found, arms), files = forecast(runs, asked, budget or ()), []
    if export:
        from mixlab.report.export import export_results
        from mixlab.report.panels import assign_colours
        from mixlab.report.scaling_plots import law_plot
        from mixlab.report.scaling_tables import scaling_tables

        plot = law_plot(found, arms, assign_colours(runs.arms))
        figures: dict[str, str | bytes] = {"laws.svg": plot.to_svg(), "laws.pdf": plot.to_pdf()}
        files = export_results(export, scaling_tables(found), figures)
    show(found.model_dump(mode="json"), as_json, lambda: _print_scaling(found, files))
