"""A torchrun job for the campaigns of faults, which it tells what happens through a log.

    faulty_job.py KIND LOCATION DIRECTORY

Unless torchrun has started it, it starts four ranks itself. It trains until the step that
DIRECTORY/last names. With "" for LOCATION it uses no Checkpointer. With ONLY_MEMORY set, no step
after the first is durable, and each tells a digest of the whole parameters and optimizer state.
"""

import faulthandler
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun

import stillframe
from ranks import RankJob

kind, location, directory = sys.argv[1], sys.argv[2], Path(sys.argv[3])
only_memory = "ONLY_MEMORY" in os.environ


def tell(**facts):
    line = json.dumps({"launcher": os.getppid(), "rank": rank, "pid": os.getpid()} | facts)
    with open(directory / "log", "a") as log:
        log.write(line + "\n")


class Trap:
    """Kills or holds its rank in the middle of a restore, once, if the test has asked for that."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if (directory / f"trap-{rank}").exists():
            (directory / f"trap-{rank}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if (directory / f"hold-{rank}").exists():
            (directory / f"hold-{rank}").unlink()
            time.sleep(1000)


def digest_of(tensors):
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest()


def wholes_of(job, step):
    return digest_of(job.wholes().values()) if only_memory and step else None


def is_last(step):
    last = directory / "last"
    reached = torch.tensor([rank == 0 and last.exists() and step >= int(last.read_text())])
    dist.broadcast(reached, 0)
    return reached.item()


def train():
    job = RankJob(kind, width=131)
    if "SEVERAL_MACHINES" in os.environ:
        del os.environ["GLOO_SOCKET_IFNAME"]  # Only the job's own groups are to need it.
    state = {"model": job.model, "trap": Trap(), "optim": job.optim}
    every = 10**9 if only_memory else 3
    with (
        stillframe.Checkpointer(location, state, every=every) if location else nullcontext() as ckpt
    ):
        step = ckpt.restore(skip=filter(None, os.environ.get("SKIP", "").split(","))) if ckpt else 0
        faulthandler.cancel_dump_traceback_later()
        tell(
            resumed=step,
            memory=bool(ckpt) and ckpt.stats()["resumed_from_memory"],
            source=ckpt and ckpt.stats()["resumed_from"],
            wholes=wholes_of(job, step),
        )
        while not is_last(step):
            job.train()
            step += 1
            if only_memory:
                tell(made=step, wholes=wholes_of(job, step))
            if ckpt and only_memory and step == 1:
                ckpt.save(step).wait()
            elif ckpt:
                ckpt.step(step)
            tell(step=step, protected=ckpt and ckpt.stats()["protected_step"])
            if ckpt and "SEVERAL_MACHINES" in os.environ:
                time.sleep(0.15 if only_memory else 0.05)  # This leaves the standbys some time.
    held = [*job.own().values(), torch.get_rng_state()]
    tell(end=step, digest=digest_of(held))


if "LOCAL_RANK" in os.environ:
    faulthandler.dump_traceback_later(120, exit=True)
    if (hang := directory / f"hang-{os.environ['RANK']}").exists():
        hang.unlink()
        os.kill(os.getpid(), signal.SIGSTOP)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    faulthandler.dump_traceback_later(90)  # shows where a restore that hangs is stuck
    rank = dist.get_rank()
    train()
    dist.barrier()
    # gloo's threads now and then abort an interpreter that is ending. A forked rank must return.
    if not multiprocessing.parent_process():
        os._exit(0)
else:
    # The ranks are forked from torchrun, so that PyTorch is imported once and not five times.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # The store's thread takes glibc's resolver lock when a rank connects, and a rank that is forked
    # just then would find it locked for ever. So none goes on until all are there.
    os.register_at_fork(after_in_child=multiprocessing.Barrier(4).wait)
    where = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    how = "--nproc-per-node=4 --start-method=fork --run-path"
    torchrun.main([*where.split(), *how.split(), *sys.argv])
