"""The queue's side of a real Prefect server: what people press there, and what they did not."""

import socket
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

import mixlab
from mixlab.errors import InputError, MixlabError, UnavailableError
from mixlab.flows.deployments import DeploymentPoller, register
from mixlab.flows.execution import PAUSED
from mixlab.flows.flow_runs import FlowRunMonitor, prefect_client, queued_state, set_waiting_state
from mixlab.flows.runner import JobFlowRuns
from mixlab.flows.scheduler import is_retryable
from mixlab.lineage import queue
from mixlab.lineage.queue import SourceBackoff, SourceUnavailableError
from tests.examples import write_study
from tests.flows.buttons import press
from tests.views import prefect


@pytest.fixture
def api(services, tmp_path, monkeypatch):
    """Calls the Prefect server that this process's client is pointed at."""
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", str(tmp_path))
    settings = {
        PREFECT_API_URL: services["PREFECT_API_URL"],
        PREFECT_API_AUTH_STRING: services["PREFECT_API_AUTH_STRING"],
    }
    with temporary_settings(settings):
        yield lambda *arguments, **options: prefect(services, *arguments, **options)


@pytest.fixture
def waiting(api, tmp_path):
    """A study as the HTTP API queues it, with the flow run that the runner gives it."""
    queue.submit(mixlab.plan(write_study(tmp_path)))
    (flow_runs := JobFlowRuns(lambda job: False)).follow_waiting_jobs()
    return flow_runs, queue.jobs()[0].flow_run_id


def standing():
    found = mixlab.results("small")
    return found.status, found.error


@contextmanager
def answering(status, body):
    """Stands where a proxy in front of Prefect would."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with temporary_settings(
                {PREFECT_API_URL: f"http://127.0.0.1:{server.server_port}/api"}
            ):
                yield
        finally:
            server.shutdown()


def test_an_error_page_cancels_nothing_and_delete_does(api, waiting):
    flow_runs, flow_run = waiting
    for status, body, cause in (
        (404, b"<html>Not Found</html>", "status 404"),
        (404, b'{"detail": "Not Found"}', "status 404"),
        (200, b"<html>Sign in</html>", "does not answer"),
        (401, b"", "PREFECT_API_AUTH_STRING"),
    ):
        with answering(status, body), pytest.raises(UnavailableError, match=cause):
            flow_runs.follow_waiting_jobs()
    assert flow_runs.may_start(queue.jobs()[0])
    api(f"flow_runs/{flow_run}", method="DELETE")
    flow_runs.follow_waiting_jobs()
    assert (standing(), queue.jobs()) == (("cancelled", None), [])


def test_a_flow_run_that_went_with_its_flow_is_made_again(api, waiting):
    flow_runs, flow_run = waiting
    found = api(f"flow_runs/{flow_run}", method="GET")
    elsewhere = api("flows/", {"name": f"lost {flow_run}"})
    moved = api("flow_runs/", {"flow_id": elsewhere["id"]})["id"]
    assert flow_runs.monitor.status(moved) == "queued"
    api(f"flows/{elsewhere['id']}", method="DELETE")
    assert flow_runs.monitor.status(moved) == "lost"

    api(f"flow_runs/{flow_run}", method="DELETE")
    JobFlowRuns(lambda job: False).follow_waiting_jobs()  # a server that never saw it
    (job,) = queue.jobs()
    assert job.flow_run_id != flow_run
    assert api(f"flow_runs/{job.flow_run_id}", method="GET")["name"] == found["name"]


def test_a_study_from_the_api_can_be_paused_resumed_and_cancelled(api, services, waiting):
    flow_runs, flow_run = waiting
    found = api(f"flow_runs/{flow_run}", method="GET")
    assert (found["name"], found["state_name"]) == ("small revision 1", "Queued")
    assert found["deployment_id"]  # without which the page has no Cancel or Pause

    press(services, flow_run, "Pause")
    assert not flow_runs.may_start(queue.jobs()[0])
    assert (standing(), len(flow_runs.paused)) == (("queued", PAUSED), 1)
    press(services, flow_run, "Resume")
    flow_runs.follow_waiting_jobs()
    assert (flow_runs.paused, standing()[1] == PAUSED) == (set(), False)
    assert api(f"flow_runs/{flow_run}", method="GET")["state_name"] == "Queued"

    press(services, flow_run, "Cancel")
    set_waiting_state(
        flow_run, queued_state()
    )  # as when it is pressed while a form is being planned
    flow_runs.follow_waiting_jobs()
    assert standing() == ("cancelled", None)
    assert api(f"flow_runs/{flow_run}", method="GET")["state_type"] == "CANCELLED"


def test_a_pause_that_runs_out_resumes_as_its_dialog_says(api, services, waiting):
    flow_runs, flow_run = waiting
    for buttons in (["Pause"], ["Pause", "Resume"]):  # a late Resume makes the server say Failed
        for button in buttons:
            press(services, flow_run, button, seconds=-1)
        assert flow_runs.may_start(queue.jobs()[0])
        assert api(f"flow_runs/{flow_run}", method="GET")["state_name"] == "Queued"


def test_a_concurrency_limit_holds_and_outlasts_a_restart(api, tmp_path):
    def submit():
        return api(f"{path}/create_flow_run", {"parameters": {"study": "study.json"}})["id"]

    def states():
        intake.enqueue_due_runs()
        return [api(f"flow_runs/{each}", method="GET")["state_name"] for each in made]

    write_study(tmp_path)
    path = f"deployments/{next(key for key, name in register().items() if name == 'prepare-data')}"
    api(path, {"concurrency_limit": 1}, method="PATCH")
    try:
        intake, made = DeploymentPoller(FlowRunMonitor()), [submit(), submit()]
        assert states() == ["Queued", "AwaitingConcurrencySlot"]
        queue.drop(queue.jobs()[0], "cancelled")
        assert states()[1] == "Queued"
        api(path, {"concurrency_options": {"collision_strategy": "CANCEL_NEW"}}, method="PATCH")
        intake, made = DeploymentPoller(FlowRunMonitor()), [submit()]
        assert (states(), len(queue.jobs())) == (["Cancelled"], 1)
    finally:
        api(path, {"concurrency_limit": None}, method="PATCH")


def test_a_refused_form_has_its_reason_in_the_log_and_holds_up_no_other(api, tmp_path):
    write_study(tmp_path)
    intake, forms = (
        DeploymentPoller(FlowRunMonitor()),
        {name: key for key, name in register().items()},
    )
    refused, taken = (
        api(f"deployments/{forms[form]}/create_flow_run", {"parameters": values})["id"]
        for form, values in (("sweep", {"text": "gone"}), ("run-study", {"study": "study.json"}))
    )
    intake.enqueue_due_runs()
    found = api(f"flow_runs/{refused}", method="GET")
    assert found["name"].startswith("text: ")
    state = found["state"]
    (line,) = api("logs/filter", {"logs": {"flow_run_id": {"any_": [refused]}}})
    assert (state["type"], line["message"], line["level"]) == ("FAILED", state["message"], 40)
    assert line["message"].startswith("text: ")
    assert [job.flow_run_id for job in queue.jobs()] == [taken]


def test_a_call_to_a_silent_prefect_ends():
    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:1/api"}), prefect_client():
        settings = get_current_settings()
        assert settings.api.request_timeout * (settings.client.max_retries + 1) < 60
    with socket.create_server(("127.0.0.1", 0)) as silent:
        own = {
            PREFECT_API_URL: f"http://127.0.0.1:{silent.getsockname()[1]}/api",
            PREFECT_API_REQUEST_TIMEOUT: 0.1,
            PREFECT_CLIENT_MAX_RETRIES: 0,
        }
        with temporary_settings(own), pytest.raises(UnavailableError, match="ReadTimeout"):
            FlowRunMonitor().status(str(uuid.uuid4()))


def test_a_source_that_stays_away_is_given_up_and_the_servers_own_services_are_not(monkeypatch):
    def plan():
        raise UnavailableError("The Hub does not answer.")

    waits = SourceBackoff()
    with pytest.raises(SourceUnavailableError):
        waits.plan(1, plan)
    assert (waits.is_due(1), waits.is_due(2)) == (False, True)
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0.01")
    time.sleep(0.02)
    with pytest.raises(MixlabError, match="The Hub does not answer") as failure:
        waits.plan(1, plan)
    assert not isinstance(failure.value, UnavailableError)

    with socket.create_server(("127.0.0.1", 0)) as held:
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{held.getsockname()[1]}")
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0")
    with pytest.raises(UnavailableError, match="Ray at RAY_ADDRESS"):
        waits.plan(1, plan)


def test_a_step_is_tried_again_after_an_outage_unless_it_has_waited_the_limit():
    short, long = UnavailableError("away"), UnavailableError("away")
    long.seconds_away = 300
    errors = (short, RuntimeError("lost"), long, InputError("wrong"), MixlabError("known"))
    assert [*map(is_retryable, errors)] == [True, True, False, False, False]
