"""Real gloo ranks, forked from the test so that they start at once."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo  # or each rank would, at its first optimizer step
import torch.distributed as dist
from settings import LONG
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# The long forms compile kernels, such as those of Muon.
RANK_SECONDS = 800 if LONG else 150


def renew_thread_pool():
    """After a fork, PyTorch aborts if two of gloo's threads are the first to ask for its pool."""
    torch.set_num_threads(torch.get_num_threads())


def on_ranks(count, main, backend="gloo"):
    """Returns what main(rank) returns on each."""

    def run(rank, directory):
        renew_thread_pool()
        try:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank-{rank}")
            store = dist.FileStore(f"{directory}/store", count)
            timeout = datetime.timedelta(seconds=RANK_SECONDS - 30)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=count, timeout=timeout
            )
            result = True, main(rank)
            # A rank that is through may be gone before another has read its last message.
            with suppress(RuntimeError):
                dist.barrier()
        except BaseException:
            result = False, traceback.format_exc()
        Path(directory, str(rank)).write_bytes(pickle.dumps(result))
        os._exit(0)

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as directory:
        processes = [fork.Process(target=run, args=[rank, directory]) for rank in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(RANK_SECONDS)
            process.kill()
        results = [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(count)]
    assert all(passed for passed, _ in results), "\n".join(str(r) for ok, r in results if not ok)
    return [result for _, result in results]


class RankJob:
    """Its sizes divide evenly by no number of ranks, and some shards are empty."""

    def __init__(self, kind, seed=0, width=67, device="cpu"):
        torch.manual_seed(seed)
        self.width, self.device = width, device
        self.model = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.Dropout(0.1),
            nn.Linear(2 * width, width),
            nn.BatchNorm1d(width),
            nn.Linear(width, 3),
        ).to(device)
        self.forward = self.model
        if kind == "ddp":
            self.forward = nn.parallel.DistributedDataParallel(self.model)
        elif kind != "alone":
            self._shard(kind, dist.get_world_size())
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.state = {"model": self.model, "optim": self.optim}
        torch.manual_seed(seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))

    def _shard(self, kind, ranks):
        shape = (ranks // 2, 2) if kind == "both" else (ranks, 1) if kind == "fsdp" else (1, ranks)
        mesh = init_device_mesh(self.device, shape, mesh_dim_names=("dp", "tp"))
        if kind != "fsdp":
            plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
            self.model[1] = nn.Identity()
            parallelize_module(self.model, mesh["tp"], plan)
        if kind != "tp":
            fully_shard(self.model, mesh=mesh["dp"])

    def train(self, steps=1):
        for _ in range(steps):
            self.optim.zero_grad()
            self.forward(torch.randn(8, self.width, device=self.device)).square().mean().backward()
            self.optim.step()
        return self

    def tensors(self):
        """The parameters and their optimizer state."""
        found = dict(self.model.named_parameters())
        for name, parameter in list(found.items()):
            found |= {f"{name}/{key}": value for key, value in self.optim.state[parameter].items()}
        return found

    def wholes(self):
        return {
            name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu().clone()
            for name, t in self.tensors().items()
        }

    def own(self):
        """All that this rank holds, with no collective."""
        held = self.tensors() | dict(self.model.named_buffers())
        return {
            name: (t.to_local() if isinstance(t, DTensor) else t).detach().cpu().clone()
            for name, t in held.items()
        }
