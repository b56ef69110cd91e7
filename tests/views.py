"""What MLflow and Prefect show."""

import json

import httpx

from mixlab.credentials import basic_authorization


class Tracked:
    def __init__(self, address):
        from mlflow import MlflowClient

        self.client = MlflowClient(address)

    def __call__(self, study, kind):
        """A study's MLflow runs of one kind, by name."""
        if (experiment := self.client.get_experiment_by_name(study)) is None:
            return {}
        found = self.client.search_runs(
            [experiment.experiment_id], f"tags.`mixlab.kind` = '{kind}'"
        )
        assert len({run.info.run_name for run in found}) == len(found)
        return {run.info.run_name: run for run in found}

    def history(self, run, metric):
        return self.client.get_metric_history(run.info.run_id, metric)


def prefect(services, path, body=None, method="POST"):
    password = services.get("PREFECT_API_AUTH_STRING")
    answer = httpx.request(
        method,
        f"{services['PREFECT_API_URL']}/{path}",
        json=body,
        auth=password and tuple(password.split(":")),
        trust_env=False,
        timeout=60,
    )
    return answer.raise_for_status().json() if answer.status_code != 204 else None


def sign_in(page, server):
    """Gives a browser's page the password, as Prefect's form and the browser's own prompt do."""
    header = basic_authorization(server.password)
    page.context.set_extra_http_headers({"Authorization": header})
    page.context.add_init_script(
        f"try {{ localStorage['prefect-password'] = {json.dumps(header.split()[1])} }} catch {{}}"
    )


def flow_runs(services, study, revision=1):
    named = {"name": {"any_": [f"{study} revision {revision}"]}}
    return prefect(services, "flow_runs/filter", {"flow_runs": named, "sort": "START_TIME_ASC"})


def of_flow_run(services, what, flow_run):
    return prefect(services, f"{what}/filter", {"flow_runs": {"id": {"any_": [flow_run["id"]]}}})
