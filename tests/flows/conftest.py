import pytest
from mlflow import MlflowClient


@pytest.fixture(scope="session")
def tracked(services):
    """A study's MLflow runs of one kind, by name."""
    client = MlflowClient(services["MLFLOW_TRACKING_URI"])

    def runs(study, kind):
        experiment = client.get_experiment_by_name(study).experiment_id
        found = client.search_runs([experiment], f"tags.`mixlab.kind` = '{kind}'")
        assert len({run.info.run_name for run in found}) == len(found)
        return {run.info.run_name: run for run in found}

    runs.history = lambda run, metric: client.get_metric_history(run.info.run_id, metric)
    return runs
