"""Build the addresses of MLflow's pages for one revision of a study."""

import json
import os
from collections.abc import Sequence
from urllib.parse import quote, urlencode

from mixlab.redaction import without_credentials
from mixlab.variables import variables

MAX_COMPARED = 50  # More runs would not fit in a link.


def mlflow_ui() -> str | None:
    address = variables().mlflow_ui_url or os.environ.get("MLFLOW_TRACKING_URI", "")
    return without_credentials(address) if address.startswith("http") else None


def _query(**values: object) -> str:
    """Return a query string with JSON values, as MLflow's comparison pages expect."""
    encoded = {name: json.dumps(value, separators=(",", ":")) for name, value in values.items()}
    return urlencode(encoded, quote_via=quote)


def revision_links(
    experiment: str, study_id: str, arms: Sequence[str], curves: Sequence[str], report: str | None
) -> dict[str, str]:
    """Return the links by title. `arms`, `curves` and `report` are ids of MLflow runs."""
    if (ui := mlflow_ui()) is None:
        return {}
    runs = f"{ui}/#/experiments/{experiment}/runs"
    own = quote(f"tags.`mixlab.study_id` = '{study_id}'")
    links = {"Runs in MLflow": f"{runs}?searchFilter={own}"}
    if len(arms) > 1:
        query = _query(runs=arms[:MAX_COMPARED], experiments=[experiment])
        links["Compare the arms"] = f"{ui}/#/compare-runs?{query}"
    if curves:
        query = _query(
            runs=curves[:MAX_COMPARED],
            experiments=[experiment],
            metric="loss",
            plot_metric_keys=["loss"],
        )
        links["Loss curves"] = f"{ui}/#/metric?{query}&x_axis=step"
    if report:
        links["Report"] = f"{runs}/{report}/artifacts/report.html"
    return links
