"""What a step() costs that takes no snapshot, and only notes the step for a clean end."""

import time

import stillframe
from bench.harness.options import Options
from bench.harness.workload import Workload

PAIRS = 30


def measure_idle(options: Options) -> dict[str, list[float]]:
    """Steps with and without the call take turns, so that a drifting clock rate cancels."""
    workload = Workload(options.shape)
    found: dict[str, list[float]] = {"A step alone": [], "With step()": [], "The call": []}
    workload.train_step()
    location = options.directory / "run"
    # So little staging is made at once, and no thread that pins memory runs beside the steps.
    with stillframe.Checkpointer(
        location, workload.state, every=10**9, staging_bytes="64M"
    ) as ckpt:
        ckpt.step(1)
        for step in range(2, PAIRS + 2):
            start = time.perf_counter()
            workload.train_step()
            middle = time.perf_counter()
            ckpt.step(step)
            called = time.perf_counter()
            workload.train_step()
            found["A step alone"].append(middle - start)
            found["With step()"].append(time.perf_counter() - middle)
            found["The call"].append(called - middle)
    return found
