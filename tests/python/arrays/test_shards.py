"""DTensors on four real ranks: each row must be the box of the whole tensor that it claims."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from rows import walk
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import stillframe
from ranks import on_ranks
from stillframe._arrays.torch.dtensor import _Cut, _start, box_of
from stillframe._core.capture import Capture

RANKS = 4


def on_mesh(check):
    def main(rank):
        torch.manual_seed(0)
        check(init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")))

    on_ranks(RANKS, main)


def assert_is_box(row, tensor, whole):
    local, offset = box_of(tensor)
    assert (row.global_shape, row.global_offset, row.shape) == (whole.shape, offset, local.shape)
    assert (row.data or 0) == tensor._local_tensor.data_ptr()
    box = tuple(slice(start, start + size) for start, size in zip(offset, row.shape, strict=True))
    assert torch.equal(local, whole[box])


def test_each_placement_gives_its_box():
    def check(mesh):
        strided = _StridedShard(0, split_factor=2)
        for rows in (1, 2, 3, 5, 8, 9):
            whole = torch.randn(rows, 3)
            for placements in (
                [Shard(0), Shard(0)],
                [Shard(1), Shard(0)],
                [Replicate(), Shard(1)],
                [Replicate(), Replicate()],
                *([[strided, Shard(0)]] if rows != 5 else []),
            ):
                tensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                found = walk({"t": tensor})
                assert found.document["state"] == {"t": {"$tensor": 0}}
                assert_is_box(found.named["t"], tensor, whole)
        pair = distribute_tensor(whole, DeviceMesh("cpu", [0, 1]), [Shard(0)])
        row = walk({"t": pair}).named["t"]
        assert_is_box(row, pair, whole)
        assert row.shape == [(5, 3), (4, 3), (0, 0), (0, 0)][dist.get_rank()]

    assert box_of(torch.ones(1)) is None
    on_mesh(check)


def test_fsdp_over_tensor_parallelism():
    def check(mesh):
        for width in (1, 3, 5, 8, 9, 13):
            plain = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 5), nn.Linear(5, 1))
            nn.init.constant_(plain[2].weight, -torch.inf)
            model = copy.deepcopy(plain)
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            fully_shard(model, mesh=mesh["dp"])
            optim = torch.optim.Adam(model.parameters(), lr=0)
            for parameter in model.parameters():
                parameter.grad = torch.ones_like(parameter)
            optim.step()
            state, capture = {"model": model, "optim": optim}, Capture()
            capture.excuse_non_finite(state)
            for found in (walk(state, capture), walk(state, capture)):
                for index, (name, whole) in enumerate(plain.named_parameters()):
                    row, parameter = found.named[f"model/{name}"], model.get_parameter(name)
                    assert_is_box(row, parameter, whole)
                    assert row.flags == (0 if name == "2.weight" and row.shape[0] else 2)
                    moment = found.named[f"optim/state/{index}/exp_avg"]
                    assert (moment.global_offset, moment.flags) == (row.global_offset, 2)
                assert found.document["optimizers"][0]["parameters"] == list(range(6))

    on_mesh(check)


def test_a_strided_shard_on_a_larger_mesh_starts_where_fsdp_cut_it():
    def chunk(items, count, which):
        return [*items.chunk(count), *[items[:0]] * count][which]

    for size, dp, tp in itertools.product(range(1, 40), (3, 4), (2, 3)):
        for dp_rank, tp_rank in itertools.product(range(dp), range(tp)):
            local = chunk(chunk(torch.arange(size), tp, tp_rank), dp, dp_rank).tolist()
            cuts = [_Cut(dp, dp_rank, tp), _Cut(tp, tp_rank, 1)]
            assert _start(size, len(local), cuts) == (local[0] if local else 0)


def test_a_later_walk_sees_a_shard_change():
    def check(mesh):
        def placed(*placements):
            return distribute_tensor(whole, mesh, placements, src_data_rank=None)

        whole, capture = torch.randn(4, 4), Capture()
        shards = {name: placed(Shard(0), Shard(1)) for name in "abcdef"}
        walk({"s": shards}, capture)
        for other in (placed(Shard(1), Shard(0)), torch.ones(2, 2), placed(Shard(0), Shard(1))):
            shards["c"] = other
            assert walk({"s": shards}, capture).rows == walk({"s": shards}).rows
        assert_is_box(walk({"s": shards}, capture).named["s/c"], other, whole)
        shards["c"] = DTensor.from_local(torch.ones(2, 2), mesh, [Partial(), Shard(0)])
        with pytest.raises(stillframe.Error, match=r"s/c.*Partial"):
            walk({"s": shards}, capture)

    on_mesh(check)


def test_what_is_no_box_is_refused(tmp_path):
    def check(mesh):
        line, whole = mesh["dp"], torch.randn(8, 2)
        strided = distribute_tensor(whole, line, [_StridedShard(0, split_factor=2)])
        lying = DTensor.from_local(whole, line, [Shard(0)], shape=(6, 2), stride=(2, 1))
        for tensor, cause in (
            (DTensor.from_local(whole, line, [Partial()]), "Partial"),
            (strided, "not one box"),
            (lying, "not one box"),
        ):
            with pytest.raises(stillframe.Error, match=f"a/0.*{cause}.*Redistribute"):
                walk({"a": [tensor]})
        with pytest.raises(stillframe.Error, match=r"only a shard.*full_tensor"):
            stillframe.save(distribute_tensor(whole, line, [Shard(0)]), tmp_path / "run")

    on_mesh(check)
