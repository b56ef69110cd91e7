"""The Prefect flow of a study: one task for each step that is not cached.

Prefect's own result cache is off, because artifacts are the cache.
"""

import heapq
import queue
import time
from collections.abc import Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

from prefect import State, flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, TaskRunFilter
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from mixlab.cluster.needs import Needs
from mixlab.cluster.pool import Pool
from mixlab.errors import InputError, MixlabError
from mixlab.flows.execution import Execution
from mixlab.steps.step import Node
from mixlab.study.plan import DATA_KINDS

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

    def run(self, nodes: Sequence[Node]) -> None:
        execution, plan = self.execution, self.execution.plan
        order = {node: index for index, node in enumerate(nodes)}
        graph = TopologicalSorter({n: [i for i in n.inputs.values() if i in order] for n in nodes})
        graph.prepare()
        ready: list[int] = []
        loads: dict[Node, float] = {}
        while graph.is_active() and not execution.cancelled.is_set():
            for node in graph.get_ready():
                heapq.heappush(ready, order[node])
            while ready and len(loads) < MAX_TASKS:
                node = nodes[ready[0]]
                needs = node.step.needs(plan.study.compute, self.pool.capacity)
                load, used = needs.load(self.pool.capacity), sum(loads.values())
                if not plan.can_run(node):
                    graph.done(node)
                # One one-device step waits in Ray's queue, so that no worker idles between two.
                elif used + (load if needs.workers > 1 else 0) <= 1.001:
                    loads[node] = load
                    self._submit(node, needs)
                else:
                    break
                heapq.heappop(ready)
            if loads:
                with suppress(queue.Empty):
                    node = self.ended.get(timeout=0.2)
                    del loads[node]
                    graph.done(node)
                    if node.key not in plan.artifacts:
                        execution.fail(
                            node, self.errors.get(node, MixlabError("its task crashed."))
                        )

    def _submit(self, node: Node, needs: Needs) -> None:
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
                self.execution.perform(node, needs, self.pool)
            except Exception as error:
                self.errors[node] = error
                raise

        after = [self.futures[i.key] for i in node.inputs.values() if i.key in self.futures]
        future = self.futures[node.key] = step.submit(wait_for=after, return_state=False)
        future.add_done_callback(lambda _: self.ended.put(node))


class _Runner(ThreadPoolTaskRunner[Any]):
    def __exit__(self, *_: Any) -> None:
        """Does not wait for tasks: after a cancel, one may be stuck in Ray Train's `fit`."""


def run_flow(execution: Execution, pool: Pool) -> None:
    """Raises InputError, before any training, if the data turns out to be wrong or too little."""
    plan, scheduler = execution.plan, _Scheduler(execution, pool)
    refusals: list[InputError] = []

    def prepare_data() -> None:
        scheduler.run([node for node in plan.pending if node.step.kind in DATA_KINDS])
        for node, error in scheduler.errors.items():
            if isinstance(error, InputError):
                raise InputError(f"{node.label}: {error}")
        plan.count_epochs()

    @flow(
        name="study",
        flow_run_name=lambda: f"{plan.study.name} revision {execution.record.revision}",
        task_runner=_Runner(MAX_TASKS),
        persist_result=False,
    )
    def study(study_id: str) -> State[Any]:
        try:
            prepare_data()
        except InputError as error:
            refusals.append(error)
            return Failed(message=str(error))
        scheduler.run([node for node in plan.pending if node.step.kind not in DATA_KINDS])
        if execution.cancelled.is_set():
            pool.close()
            return Cancelled(message="Stopped by the user. The same command resumes it.")
        if execution.failures:
            return Failed(message=f"{len(execution.failures)} step(s) failed.")
        return Completed()

    state = study(execution.record.id, return_state=True)
    _await_recording(state, len(scheduler.futures), 2 if execution.cancelled.is_set() else 20)
    if refusals:
        raise refusals[0]


def _await_recording(state: State[Any], tasks: int, seconds: float) -> None:
    """Tasks' states reach the server as events, and a local server is about to be stopped."""
    ours = FlowRunFilter(id=FlowRunFilterId(any_=[state.state_details.flow_run_id]))
    ended = TaskRunFilter.model_validate({"state": {"type": {"any_": ["COMPLETED", "FAILED"]}}})
    deadline = time.monotonic() + seconds
    with get_client(sync_client=True) as client:
        while tasks and time.monotonic() < deadline:
            if client.read_task_runs(flow_run_filter=ours, task_run_filter=ended, offset=tasks - 1):
                return
            time.sleep(0.2)
