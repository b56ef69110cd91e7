"""The subprocess that starts Prefect and Ray, and runs a study's flow. `launch` is its parent.

A separate process keeps Ray's and Prefect's settings, signal handlers and logs out of the
caller's process, which may be a notebook.
"""

from mixlab.analysis.results import Results
from mixlab.cluster.child import Parent, child_main
from mixlab.flows.execution import Execution
from mixlab.flows.launch import reconcile
from mixlab.lineage.recorder import StudyRecorder
from mixlab.retry import announce_to
from mixlab.services.servers import prefect_server


def _drive(parent: Parent, recorder: StudyRecorder, ended: Results | None) -> None:
    """Run the study's flow. If the study has `ended`, only update MLflow and Prefect."""
    plan = recorder.plan
    if ended:
        parent.emit({"stage": "Filling in MLflow"})
        if failure := reconcile(ended, plan):
            parent.emit({"note": failure})
        return
    if recorder.given_flow_run and not recorder.job:  # Only a pause leaves it with a flow run.
        from mixlab.flows.study_flow import await_resume

        if not await_resume(recorder, parent.emit):
            return
    parent.emit({"stage": "Starting Prefect, Ray and MLflow"})
    with prefect_server() as own_server:  # The rest of the block runs while the server starts.
        runtime = None
        if not plan.is_finished:
            from mixlab.cluster.connection import connect

            connect(parent.scratch)
        execution = Execution(recorder, parent.emit)
        if not plan.is_finished:
            from mixlab.flows.runtime import RayRuntime

            # The workers start now, while this process imports Prefect.
            runtime = RayRuntime(parent.scratch, execution)
        from mixlab.flows.study_flow import StudyFlow
    parent.on_stop = execution.stopping.set
    with announce_to(execution.on_outage):
        StudyFlow(execution, runtime, has_ui=own_server is None).run()


if __name__ == "__main__":
    child_main(_drive)
