"""The Prefect flow of a study: one task for each step that is not cached.

Prefect's own result cache is off, because artifacts are the cache.
"""

import heapq
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any
from uuid import UUID

from prefect import State, flow, get_client, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import TaskRunFilter
from prefect.flow_engine import run_flow_sync
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Completed, Crashed, Failed, Pending
from prefect.task_runners import ThreadPoolTaskRunner

from mixlab.analysis.export import plain
from mixlab.analysis.summary import summary
from mixlab.cluster.admission import ClusterTooSmallError
from mixlab.cluster.pool import Pool
from mixlab.errors import InputError, MixlabError
from mixlab.flows.execution import Execution
from mixlab.flows.flow_runs import (
    FLOW,
    end_flow_run,
    is_cancelled,
    mark_queued,
    prefect_ui,
    tasks_of,
)
from mixlab.redaction import describe
from mixlab.steps.step import Node
from mixlab.study.plan import DATA_KINDS
from mixlab.study.record import KILLED

RETRIES = 2
MAX_TASKS = 256


def _worth_retrying(_task: object, _run: object, state: State[Any]) -> bool:
    """A lost worker may do better next time; a known cause will not go away."""
    return not isinstance(state.data, MixlabError)


class _Scheduler:
    """Submits a step when its inputs exist and the cluster has room, earliest in the plan first."""

    def __init__(self, execution: Execution, pool: Pool) -> None:
        self.execution, self.pool = execution, pool
        self.futures: dict[str, PrefectFuture[None]] = {}
        self.ended: queue.Queue[Node] = queue.Queue()
        self.errors: dict[Node, BaseException] = {}
        self.too_small: ClusterTooSmallError | None = None
        """This failure is the study's, and is told once however many steps it stops."""

    def run(self, nodes: Sequence[Node]) -> None:
        execution, plan = self.execution, self.execution.plan
        order = {node: index for index, node in enumerate(nodes)}
        graph = TopologicalSorter({n: [i for i in n.inputs.values() if i in order] for n in nodes})
        graph.prepare()
        ready: list[int] = []
        loads: dict[Node, float] = {}
        capacity = self.pool.capacity
        while graph.is_active() and not execution.stopping.is_set():
            if capacity != (capacity := self.pool.capacity):  # nodes have joined or left
                loads = {node: execution.needs(node, capacity).load(capacity) for node in loads}
            for node in graph.get_ready():
                heapq.heappush(ready, order[node])
            while ready and len(loads) < MAX_TASKS:
                node = nodes[ready[0]]
                needs = execution.needs(node, capacity)
                load, used = needs.load(capacity), sum(loads.values())
                # One step more than fits waits in Ray's queue, so that no worker idles between
                # two, and so that an autoscaler sees that there is more to do.
                may_queue = needs.workers == 1 or self.pool.admission.named
                if not plan.can_run(node):
                    graph.done(node)
                elif used + (0 if may_queue else load) <= 1.001:
                    loads[node] = load
                    self._submit(node)
                else:
                    break
                heapq.heappop(ready)
            if loads:
                with suppress(queue.Empty):
                    node = self.ended.get(timeout=0.2)
                    del loads[node]
                    graph.done(node)
                    if node.key not in plan.artifacts:
                        self._fail(node, self.errors.get(node, MixlabError("its task crashed.")))

    def _fail(self, node: Node, error: BaseException) -> None:
        if isinstance(error, ClusterTooSmallError):
            self.too_small = error
        else:
            self.execution.fail(node, error)

    def _submit(self, node: Node) -> None:
        @task(
            name=node.step.kind,
            task_run_name=lambda: node.label,
            retries=RETRIES,
            retry_delay_seconds=1,
            retry_condition_fn=_worth_retrying,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        def step() -> None:
            try:
                self.execution.perform(node, self.pool)
            except Exception as error:
                self.errors[node] = error
                raise

        after = [self.futures[i.key] for i in node.inputs.values() if i.key in self.futures]
        future = self.futures[node.key] = step.submit(wait_for=after, return_state=False)
        future.add_done_callback(lambda _: self.ended.put(node))


class _Runner(ThreadPoolTaskRunner[Any]):
    def __exit__(self, *_: Any) -> None:
        """Does not wait for tasks: after a cancel, one may be stuck in Ray Train's `fit`."""


def _do_steps(execution: Execution, scheduler: _Scheduler) -> None:
    """Raises InputError, before any training, if the data turns out to be wrong or too little."""
    plan = execution.plan
    scheduler.run([node for node in plan.pending if node.step.kind in DATA_KINDS])
    for node, error in scheduler.errors.items():
        if isinstance(error, InputError):
            raise InputError(f"{node.label}: {error}")
    plan.count_epochs()
    scheduler.run([node for node in plan.pending if node.step.kind not in DATA_KINDS])


def _mind_prefect(execution: Execution, flow_run: str) -> None:
    while not execution.stopping.wait(2):
        with suppress(Exception):  # Prefect may be away for a moment
            if is_cancelled(flow_run):
                execution.emit({"cancelled": True})
                execution.stopping.set()


def run_flow(execution: Execution, pool: Pool, *, has_ui: bool) -> None:
    """Runs as the flow run that a deployment made, if one did, and otherwise as a new one."""
    record, scheduler = execution.record, _Scheduler(execution, pool)

    @flow(
        name=FLOW,
        task_runner=_Runner(MAX_TASKS),
        persist_result=False,
    )
    def study() -> State[Any]:
        cause = None
        try:
            _do_steps(execution, scheduler)
            if scheduler.too_small:
                execution.emit({"crashed": (cause := describe(scheduler.too_small))})
        except InputError as error:
            execution.emit({"refused": (cause := describe(error))})
        pool.close()
        results = execution.close(cause)
        if execution.stopping.is_set():
            if record.job and not (record.is_cancelled() or is_cancelled(identity)):
                return Crashed(message="The server stopped. The study goes on when it is back.")
            return Cancelled(message="Running the study again resumes it.")
        create_markdown_artifact(summary(results, execution.mirror.links), "results", plain(title))
        return Completed() if results.status == "finished" else Failed(message=results.error)

    title = f"{record.plan.study.name} revision {record.revision}"
    if earlier := record.row().flow_run_id:
        end_flow_run(earlier, "failed", KILLED)
    with get_client(sync_client=True) as client:
        if identity := record.given_flow_run or "":
            if is_cancelled(identity):
                execution.emit({"cancelled": True})
                return
            mark_queued(identity)
            flow_run = client.read_flow_run(UUID(identity))
            client.update_flow_run(flow_run.id, tags={*flow_run.tags, title})
        else:
            flow_run = client.create_flow_run(study, title, parameters={}, state=Pending())
    record.note(flow_run_id=(identity := str(flow_run.id)))
    url = f"{prefect_ui()}/runs/flow-run/{identity}" if has_ui else None
    execution.mirror.belongs_to(identity, url)
    threading.Thread(target=_mind_prefect, args=[execution, identity], daemon=True).start()

    run_flow_sync(study, flow_run, parameters={}, return_type="state")
    stopped = execution.stopping.is_set()
    _await_recording(identity, len(scheduler.futures), 2 if stopped else 20)
    end_flow_run(identity, "cancelled" if stopped else "failed", None)
    if not execution.mirror.failure:
        record.note(flow_run_id=None)


def _await_recording(flow_run: str, tasks: int, seconds: float) -> None:
    """Tasks' states reach the server as events, and a local server is about to be stopped."""
    ours = tasks_of(flow_run)
    ended = TaskRunFilter.model_validate({"state": {"type": {"any_": ["COMPLETED", "FAILED"]}}})
    deadline = time.monotonic() + seconds
    with get_client(sync_client=True) as client:
        while tasks and time.monotonic() < deadline:
            if client.read_task_runs(flow_run_filter=ours, task_run_filter=ended, offset=tasks - 1):
                return
            time.sleep(0.2)
