"""The quickstart's 12 runs through mixlab, against Ray Train alone and against the bare loop.

Prefect, Ray and MLflow's database are up and the data is prepared before any clock starts.
Every contender trains and scores the same 12 runs, with as many at once as there are cores.
"""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import Row, main, say, timed

import mixlab
from mixlab.flows.services import local_services
from mixlab.study.direct import perform_plan
from mixlab.study.plan import DATA_KINDS, Plan

CORES = min(12, os.cpu_count() or 1)


def bare_run(home: str, plan: Plan, index: int) -> None:
    os.environ["MIXLAB_HOME"] = home
    run = plan.runs[index]
    perform_plan(replace(plan, nodes=[run.train, *run.evals.values()]))


def bare(plan: Plan) -> None:
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(bare_run, os.environ["MIXLAB_HOME"], plan), range(len(plan.runs))))


def fit_each(plan: Plan) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from mixlab.cluster.ray_train import FileRendezvous

    home = os.environ["MIXLAB_HOME"]

    def fit(index: int) -> None:
        TorchTrainer(
            lambda: bare_run(home, plan, index),
            torch_config=FileRendezvous("gloo", meeting=f"file://{home}/meeting-{index}"),
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(name=f"run-{index}", storage_path=f"{home}/fits"),
        ).fit()

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(fit, range(len(plan.runs))))


def through_mixlab(plan: Plan) -> None:
    assert mixlab.run(plan.study, progress=False).status == "finished"


def sweep() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MIXLAB_HOME"] = f"{folder}/services"
        with local_services() as named:
            os.environ |= named | {"MIXLAB_HOME": f"{folder}/data"}
            import mlflow
            import ray

            mlflow.MlflowClient().search_experiments()
            ray.init(log_to_driver=False)
            plan = mixlab.plan("quickstart")
            perform_plan(replace(plan, nodes=[n for n in plan.nodes if n.step.kind in DATA_KINDS]))

            def measure(contender: Callable[[Plan], None]) -> float:
                home = shutil.copytree(Path(folder, "data"), Path(folder, contender.__name__))
                os.environ["MIXLAB_HOME"] = str(home)
                seconds = timed(partial(contender, mixlab.plan("quickstart")))
                assert not mixlab.plan("quickstart").pending
                say(f"  {contender.__name__} {seconds:.0f} s")
                return seconds

            alone, mine, fits = map(measure, (bare, through_mixlab, fit_each))
            ray.shutdown()
    for case, peer, theirs, target in (
        ("fit", "one Ray Train fit() per run", fits, 2.0),
        ("bare", "the bare loop", alone, 0.85),
    ):
        yield Row(case, peer, theirs / mine, target, f"{theirs:.0f} s against {mine:.0f} s")


if __name__ == "__main__":
    main({("fit", "bare"): sweep})
