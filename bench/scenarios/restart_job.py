"""The job that restart.py kills: restart_job DIRECTORY SHAPE alone|ddp|fsdp."""

import os
import sys
import time
from functools import partial
from pathlib import Path

from bench.harness.journal import Journal
from bench.harness.shapes import Shape

STEPS_BEFORE_PAUSE = 3


def train(directory: Path, shape: Shape, kind: str) -> None:
    rank = int(os.environ.get("RANK", 0))
    record = partial(Journal(directory).record, rank=rank, pid=os.getpid())
    record(script=True)
    import torch.distributed as dist

    import stillframe
    from bench.harness.workload import Workload

    workload = Workload(shape, kind)
    record(built=True)
    last, paused = directory / "last", directory / f"paused-{rank}"
    with stillframe.Checkpointer(directory / "run", workload.state, keep=1) as ckpt:
        step = first = ckpt.restore()
        record(resumed=step)
        while not (last.exists() and step >= int(last.read_text())):
            workload.train_step()
            step += 1
            record(step=step)
            ckpt.step(step)
            if step == first + STEPS_BEFORE_PAUSE:
                ckpt.wait()
                paused.touch()
                while paused.exists() and not last.exists():
                    time.sleep(0.01)
    record(bits=workload.fingerprint())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]), Shape.from_argument(sys.argv[2]), sys.argv[3])
