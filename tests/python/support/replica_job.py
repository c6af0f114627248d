"""Jobs in which some of the ranks repeat each other's tensors.

As a program it is one of four ranks on two machines. It uses gloo without a GPU, and its last rank
is killed once, with its machine:

replica_job.py across|within|zero DIRECTORY KILL_AT
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import bits
from machines import Machine, free_port
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import stillframe
from ranks import RankJob

WIDTH, STEPS, KILL_AT = 512, 16, 9


def hsdp_job(layout="across", **options):
    """The replicas of a shard are ranks 0 and 2 if they are `across`, and else 0 and 1."""
    job, ranks = RankJob("alone", **options), torch.arange(dist.get_world_size())
    grid = ranks.view(2, -1) if layout == "across" else ranks.view(-1, 2).T
    fully_shard(job.model, mesh=DeviceMesh(job.device, grid, mesh_dim_names=("copy", "shard")))
    job.state["optim"] = job.optim = torch.optim.AdamW(job.model.parameters(), lr=0.01)
    return job


def zero_job(kind=torch.optim.AdamW, zero=(), **options):
    job = RankJob("ddp", **options)
    job.optim = ZeroRedundancyOptimizer(job.model.parameters(), kind, lr=0.01, **dict(zero))
    job.state = {"model": job.forward, "optim": job.optim}
    return job


def start(directory, kind, kill_at, variables):
    directory.mkdir()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        Machine(
            directory / f"log-{n}",
            ["--memory-every=1", *torchrun, f"--node-rank={n}", __file__, kind, directory, kill_at],
            **variables,
        )
        for n in range(2)
    ]


def check_a_lost_machine(tmp_path, kind, **variables):
    """The new machine resumes from its peer, and the job ends as one that was left alone."""
    for name, kill_at in ("killed", KILL_AT), ("alone", 0):
        machines = start(tmp_path / name, kind, kill_at, variables)
        try:
            if kill_at:
                machines[1].ends_with(-9).start()
            for machine in machines:
                machine.ends_with(0)
        finally:
            for machine in machines:
                machine.kill()
        if kill_at:
            (resumed,) = machines[1].events("resumed")
            assert resumed["from"] == "peer" and 5 < resumed["step"] <= KILL_AT
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    for rank in range(4):
        assert (killed / f"bits-{rank}").read_text() == (alone / f"bits-{rank}").read_text()
    once = 3 * sum(p.nbytes for p in RankJob("alone", width=WIDTH).model.parameters())
    assert once < stillframe.snapshots(killed / "run")[-1].bytes < 1.02 * once


def main(kind, directory, kill_at):
    rank, device = int(os.environ["RANK"]), "cuda" if torch.cuda.is_available() else "cpu"
    torch.use_deterministic_algorithms(True)
    if device == "cuda":
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "LOCAL_RANK": "0"}
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if kind == "zero":
        job = zero_job(zero={"parameters_as_bucket_view": True}, width=WIDTH, device=device)
    else:
        job = hsdp_job(kind, width=WIDTH, device=device)
    with stillframe.Checkpointer(directory / "run", job.state, every=5) as ckpt:
        for step in range(ckpt.restore() + 1, STEPS + 1):
            job.train()
            ckpt.step(step)
            time.sleep(0.2 * (0 < step <= kill_at))  # These steps are much quicker than a copy.
            if rank == 3 and step == kill_at and not (directory / "killed").exists():
                (directory / "killed").touch()
                time.sleep(2)
                os.kill(int(os.environ["STILLFRAME_RUN"].partition(":")[0]), 9)
                os.kill(os.getpid(), 9)
    job.optim = getattr(job.optim, "optim", job.optim)
    digest = hashlib.sha256(b"".join(map(bits, job.own().values())))
    (directory / f"bits-{rank}").write_text(digest.hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
