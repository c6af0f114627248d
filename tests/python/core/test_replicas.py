"""Shards that only some of the ranks repeat, as under HSDP and tensor parallelism."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same, steps_in, stillframe_command
from replica_job import check_a_lost_machine, hsdp_job
from safetensors.torch import load_file
from settings import LONG
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stillframe
from ranks import RankJob, on_ranks
from stillframe.dcp import Reader, Writer

WIDTH = 1023


def data_of(location, step):
    """The bytes that each rank has written."""
    parts = (location.glob(f"step-{step:010d}.*-*-*.{rank}.?.data.sf") for rank in range(4))
    return [sum(path.stat().st_size for path in paths) for paths in parts]


def test_hsdp_is_stored_once_and_resumes_on_any_ranks(location):
    def main(rank):
        job = hsdp_job(width=WIDTH)
        with stillframe.Checkpointer(location, job.state, every=2) as ckpt:
            for step in (1, 2):
                job.train()
                ckpt.step(step)
        saved = job.wholes()
        expected, resumed = job.train().own(), hsdp_job(seed=9, width=WIDTH)
        with stillframe.Checkpointer(location, resumed.state) as ckpt:
            assert ckpt.restore() == 2
        assert_same(resumed.train().own(), expected)
        return rank or saved

    wholes = on_ranks(4, main)[0]
    once = sum(tensor.nbytes for tensor in wholes.values())
    assert once < sum(data_of(location, 2)) < 1.01 * once
    assert max(data_of(location, 2)) < 0.28 * once
    stillframe_command("verify", location)

    def resume(rank):
        job = RankJob("fsdp", seed=9, width=WIDTH)
        with stillframe.Checkpointer(location, job.state) as ckpt:
            assert ckpt.restore() == 2
        assert_same(job.wholes(), wholes)

    on_ranks(3, resume)
    stillframe_command("export", location, location.with_name("out.safetensors"), "--key=model")
    for model in (
        stillframe.load(location)["model"],
        load_file(location.with_name("out.safetensors")),
    ):
        for name in (name for name in wholes if "/" not in name):
            assert_same(model[name], wholes[name], name)


def test_dcp_stores_hsdp_once_too(location):
    def main(rank):
        job = hsdp_job(width=512).train()
        state = dict(zip(("model", "optim"), get_state_dict(job.model, job.optim), strict=True))
        dcp.save(state, storage_writer=Writer(location, 1))
        resumed = hsdp_job(seed=9, width=512).train()
        state = dict(zip(state, get_state_dict(resumed.model, resumed.optim), strict=True))
        dcp.load(state, storage_reader=Reader(location))
        assert_same(resumed.wholes(), job.wholes())
        return sum(tensor.nbytes for tensor in job.tensors().values())

    once = on_ranks(4, main)[0]
    assert once < sum(data_of(location, 1)) < 1.03 * once


def placed(seed):
    """A tensor of 4 MiB for each way to lie on a mesh, and one that a pair of ranks lacks."""
    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    ways = {
        "along_a": [Replicate(), Shard(0)],
        "along_b": [Shard(1), Replicate()],
        "everywhere": [Replicate(), Replicate()],
        "nowhere": [Shard(0), Shard(1)],
    }
    state = {
        name: nn.Parameter(
            distribute_tensor(torch.randn(1024, 1024), mesh, way, src_data_rank=None)
        )
        for name, way in ways.items()
    }
    stage = dist.get_rank() // 2
    return state | {"stage": {str(stage): nn.Parameter(torch.randn(1024, 1024) + stage)}}


def local_parts(state):
    found = {name: p.to_local() for name, p in state.items() if name != "stage"} | state["stage"]
    return {name: tensor.detach() for name, tensor in found.items()}


def test_each_set_of_ranks_stores_its_tensors_once_and_not_again_while_they_are_frozen(location):
    def main(rank):
        state, resumed = placed(0), placed(1)
        with stillframe.Checkpointer(location, state, every=1, keep=None) as ckpt:
            for step in range(1, 7):
                local_parts(state)["along_b"].add_(1)
                ckpt.step(step)
        with stillframe.Checkpointer(location, resumed) as ckpt:
            assert ckpt.restore() == 6
        assert_same(local_parts(resumed), local_parts(state))

    on_ranks(4, main)
    assert [size // 2**20 for size in data_of(location, 1)] == [6] * 4
    assert sum(data_of(location, 6)) // 2**20 == 4


def test_a_replica_that_drifts_keeps_its_own_bytes_and_the_rest_is_still_shared(location):
    def main(rank):
        state, resumed = placed(0), placed(1)
        with stillframe.Checkpointer(location, state, every=2, keep=None) as ckpt:
            for step in range(1, 7):
                # The chunk that it changes is one that its replica is to store.
                local_parts(state)["along_a"][0, 0] += rank == 3 and step == 4
                ckpt.step(step)
                ckpt.wait()
            local_parts(state)["along_b"][0, 0] += rank == 1
            ckpt.save(7)
        assert ckpt.stats()["dropped"] == 1
        with stillframe.Checkpointer(location, resumed) as ckpt:
            assert ckpt.restore() == 7
        assert_same(local_parts(resumed), local_parts(state))

    on_ranks(4, main)
    assert steps_in(location) == [2, 6, 7]
    assert [row.bytes // 2**20 for row in stillframe.snapshots(location)] == [24, 26, 28]
    with pytest.raises(stillframe.MismatchError, match="different values as along_a, along_b,"):
        stillframe.load(location)


@pytest.mark.skipif(not LONG, reason="it starts four ranks three times; make test-long runs it")
@pytest.mark.parametrize("kind", ["across", "within", "zero"])
def test_a_new_machine_resumes_from_its_peer(tmp_path, kind):
    check_a_lost_machine(tmp_path, kind)
