"""Builds the report's tables about the models: their cost, expert routing and outliers."""

from collections import defaultdict
from statistics import fmean

from mixlab.planning.plan import Plan
from mixlab.report.table import Cell, Table

_OUTLIERS = {
    "weight_peak": "Weight peak",
    "input_max": "Largest input",
    "input_rms": "Input RMS",
    "input_kurtosis": "Input kurtosis",
    "outlier_channels": "Outlier channels",
}


def _costs(plan: Plan) -> Table:
    rows: list[list[Cell]] = []
    for run in plan.first_runs:
        traits = plan.traits(run)
        sizes = (traits[name] for name in ("parameters", "active parameters", "tokens"))
        rows.append([run.arm.name, *sizes, f"{traits['FLOPs']:.3g}"])
    return Table(
        "Size and cost",
        "Active parameters leave out the FFN experts that a token does not choose. Tokens and "
        "training FLOPs are over all of a run's phases.",
        ["Arm", ">Parameters", ">Active", ">Tokens", ">FLOPs"],
        rows,
    )


def _routing(plan: Plan) -> Table:
    cells = defaultdict(list)
    for run in plan.runs:
        for metric, node in run.evals.items():
            if not ((made := plan.artifacts.get(node.key)) and "routing" in made.facts):
                continue
            scored = next(p for p in run.phases.values() if p.node.key == node.inputs["model"].key)
            names = [[b.name for b in phase.branches] for phase in scored.path if phase.branches]
            for router, shares in made.facts["routing"].items():
                own = names[-1] if names else map(str, range(len(shares)))
                cells[run.arm.name, metric, router].append(dict(zip(own, shares, strict=True)))
    experts = list(dict.fromkeys(name for runs in cells.values() for name in runs[0]))
    return Table(
        "Routing by source",
        "On held-out text, as means over seeds: each FFN expert's share of the choices, and each "
        "attention expert's mean gate. Experts are named for their branches.",
        ["Arm", "Text", "Router", *(f">{name}" for name in experts)],
        [
            [*cell, *(fmean(run[n] for run in runs) if n in runs[0] else None for n in experts)]
            for cell, runs in cells.items()
        ],
    )


def _outliers(plan: Plan) -> Table:
    cells, seen = defaultdict(list), set()
    for run in plan.runs:
        made = (plan.artifacts.get(node.key) for node in run.evals.values())
        found = [each.facts["outliers"] for each in made if each and "outliers" in each.facts]
        if found and run.train.key not in seen:
            seen.add(run.train.key)
            for matrix in found[0]:
                cells[run.arm.name, matrix["matrix"]].append(matrix)
    return Table(
        "Outliers before quantization",
        "Quantized arithmetic was simulated. These are from the first quantized "
        "evaluation's text, as means over seeds, once for arms that share a model. The weight peak "
        "is the largest weight over their RMS. Normal inputs have a kurtosis of 3, and an outlier "
        "channel reaches 6.",
        ["Arm", "Matrix", *(f">{title}" for title in _OUTLIERS.values())],
        [
            [*cell, *(fmean(m[name] for m in own) for name in _OUTLIERS)]
            for cell, own in cells.items()
        ],
    )


def model_tables(plan: Plan) -> list[Table]:
    return [table for table in (_costs(plan), _routing(plan), _outliers(plan)) if table.rows]
