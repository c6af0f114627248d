"""The job of replacement.py: replacement_job DIRECTORY SHAPE. Only its first step is durable."""

import itertools
import os
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.harness.journal import Journal
from bench.harness.shapes import Shape

# Two machines share this host, so the default budget would depend on which one started first.
SHARDS_IN_BUDGET, MARGIN_BYTES = 6.5, 2**26


def train(directory: Path, shape: Shape) -> None:
    import stillframe
    from bench.harness.workload import Workload
    from bench.savers.own import timed_restore

    record = partial(Journal(directory).record, rank=int(os.environ["RANK"]), pid=os.getpid())
    # The two ranks share one GPU, so they share the batch too.
    workload = Workload(replace(shape, rows=-(-shape.rows // 2)), "fsdp")
    budget = int(SHARDS_IN_BUDGET * shape.state_bytes() / 2) + MARGIN_BYTES
    location = directory / "run"
    with stillframe.Checkpointer(
        location, workload.state, every=10**9, staging_bytes=budget
    ) as ckpt:
        since = time.monotonic()
        first, reading = timed_restore(ckpt)
        if first:
            seconds, source = time.monotonic() - since, ckpt.stats()["resumed_from"]
            record(
                resumed=first,
                seconds=seconds,
                reading=reading,
                source=source,
                bits=workload.fingerprint(),
            )
        for step in itertools.count(first + 1):
            workload.train_step()
            bits = workload.fingerprint()
            if step == 1:
                ckpt.save(step).wait()
            else:
                ckpt.step(step)
            stats = ckpt.stats()
            record(
                step=step, bits=bits, protected=stats["protected_step"], bytes=stats["state_bytes"]
            )


if __name__ == "__main__":
    train(Path(sys.argv[1]), Shape.from_argument(sys.argv[2]))
