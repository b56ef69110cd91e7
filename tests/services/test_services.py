import httpx
import psutil


def test_an_idle_prefect_server_does_not_spin(services):
    children = psutil.Process().children(recursive=True)
    (server,) = (child for child in children if _is_prefect(child))
    assert any(server.cpu_percent(interval=1) < 50 for _ in range(30))


def _is_prefect(process):
    return "mixlab.services.auth:prefect" in (process.as_dict(["cmdline"])["cmdline"] or [])


def test_with_a_password_neither_ui_answers_without_it(services):
    mlflow = f"{services['MIXLAB_MLFLOW_UI_URL']}/api/2.0/mlflow/experiments/search"
    for url, body in (
        (mlflow, {"max_results": 1}),
        (f"{services['PREFECT_API_URL']}/flows/filter", {}),
    ):
        tries = (None, ("mixlab", "wrong"), ("mixlab", "the tests' password"))
        answers = [httpx.post(url, json=body, auth=auth, trust_env=False) for auth in tries]
        assert [answer.status_code for answer in answers] == [401, 401, 200]
