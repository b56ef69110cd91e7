"""`make check-gpu`: the single-card checks of `mixlab doctor --gpu`, and then the GPU benchmarks.

It needs a PyTorch image and no service. Each stage has under 8 minutes, and all have 15. The
results are saved after every stage, so a machine that is taken away loses only the last.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from harness import ROOT, say

from mixlab.diagnostics.stages import STAGE_SECONDS, STAGES, Check, run_process, run_stage
from mixlab.files import atomic_write

ALL_SECONDS = 900
BENCHMARKS = {
    "bench-attention": ("attention", "gpu-gist4", "gpu-gist8", "gpu-flex"),
    "bench-train": ("train", "gpu-1b"),
    "bench-train-gist": ("train", "gpu-1b-gist"),
}


def run_benchmark(stage: str, seconds: float) -> list[Check]:
    """A missed target is reported, and is no failure."""
    script, *cases = BENCHMARKS[stage]
    command = [sys.executable, str(ROOT / "benchmarks" / f"{script}.py"), "--json"]
    output, failure = run_process(stage, [*command, *(f"--case={x}" for x in cases)], seconds)
    if failure:
        return [failure]
    words = "{ratio:.2f} of {peer}, against a target of {target}: {detail}"
    rows = json.loads(output)["rows"]
    return [Check(row["case"], True, words.format_map(row), None, row) for row in rows]


def main() -> int:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=[*STAGES, *BENCHMARKS])
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "check-gpu.json")
    parser.add_argument("--rehearse", action="store_true", help="run the checks on the CPU")
    arguments, began = parser.parse_args(), time.monotonic()
    if not (arguments.rehearse or torch.cuda.is_available()):
        say(f"torch {torch.__version__} finds no GPU. To use the CPU, add ARGS=--rehearse.")
        return 1
    kind = "cpu" if arguments.rehearse else "cuda"
    device = "cpu" if arguments.rehearse else torch.cuda.get_device_name()
    checks, times = list[Check](), {}
    for stage in arguments.stage or [*STAGES, *(() if arguments.rehearse else BENCHMARKS)]:
        start = time.monotonic()
        if (seconds := min(STAGE_SECONDS, began + ALL_SECONDS - start)) < 10:
            found = [Check(stage, False, "No time was left.", f"Add ARGS=--stage={stage}.")]
        elif stage in BENCHMARKS:
            found = run_benchmark(stage, seconds)
        else:
            found = [*run_stage(stage, kind, seconds)]
        checks, times[stage] = [*checks, *found], round(time.monotonic() - start, 1)
        for check in found:
            print(f"{check.name:18}{'ok' if check.ok else 'FAILED':8}{check.detail}", flush=True)
        results = {"ok": all(check.ok for check in checks), "device": device, "seconds": times}
        results |= {"torch": torch.__version__, "checks": [check._asdict() for check in checks]}
        atomic_write(arguments.output, json.dumps(results, indent=2))
    say(f"The results are in {arguments.output}.")
    return int(not all(check.ok for check in checks))


if __name__ == "__main__":
    sys.exit(main())
