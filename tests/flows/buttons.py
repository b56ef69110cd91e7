"""Sends what the buttons of a flow run's page send."""

from datetime import UTC, datetime, timedelta

from tests.views import prefect


def press(services, flow_run, button, seconds=3600):
    if button == "Resume":
        return prefect(services, f"flow_runs/{flow_run}/resume")
    until = (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
    details = {"pause_timeout": until, "pause_reschedule": True}
    state = {
        "Cancel": {"type": "CANCELLING", "name": "Cancelling"},
        "Pause": {"type": "PAUSED", "name": "Suspended", "state_details": details},
    }[button]
    return prefect(services, f"flow_runs/{flow_run}/set_state", {"state": state, "force": True})
