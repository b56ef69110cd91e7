"""Lays out scaling laws and their predictions as tables, for the terminal and exports."""

from mixlab.analysis.scaling.forecast import Prediction, Scaling
from mixlab.report.table import Cell, Table, format_cell
from mixlab.settings import format_count


def scaling_tables(found: Scaling, *, readable: bool = False) -> dict[str, Table]:
    """Return the tables by the name of the file that each is exported to.

    With `readable`, counts and intervals are formatted as text.
    """

    def cells(run: Prediction) -> list[Cell]:
        if not readable:
            return [run.parameters, run.tokens, run.value, run.low, run.high]
        span = run.low and f"{format_cell(run.low)} to {format_cell(run.high)}"
        return [format_count(run.parameters), format_count(run.tokens), run.value, span]

    def share(error: float | None) -> Cell:
        return f"{error:.2%}" if readable and error is not None else error

    ends = [">95% interval"] if readable else [">low", ">high"]
    columns = [">parameters", ">tokens", f">{found.metric}", *ends]
    return {
        "laws": Table(
            f"Laws of {found.metric}, for N parameters, D tokens and C = 6ND FLOPs",
            "",
            ["arm", "law", ">sizes", ">fit error", ">back-test error"],
            [
                [law.arm, law.formula, law.sizes, share(law.fit_error), share(law.backtest_error)]
                for law in found.laws
            ],
        ),
        "predictions": Table(
            "Predictions", "", ["arm", *columns], [[p.arm, *cells(p)] for p in found.predictions]
        ),
        "best-sizes": Table(
            "The best size for a budget",
            "",
            ["arm", ">FLOPs", *columns],
            [
                [best.arm, f"{best.flops:.3g}" if readable else best.flops, *cells(best)]
                for law in found.laws
                for best in law.best
            ],
        ),
    }
