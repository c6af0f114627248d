"""Stores that releases wrote. Never regenerate one: add a folder for each new format."""

import collections
import itertools
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same, steps_in, stillframe_command
from settings import ROOT

import stillframe


def state_at(step):
    weight = torch.arange(12.0).reshape(3, 4) + step
    tensors = {"weight": weight, "tied": weight.t(), "half": weight.bfloat16()}
    values = [None, 2**70, float("-inf"), 1j, "é\0", b"\xff", (1,), {2}, range(3), torch.int8]
    values += [collections.Counter({step: 2}), collections.OrderedDict(a=np.float16(step))]
    values += [{n: weight + n for n in range(8)}, {n: {"a": weight * n} for n in range(8)}]
    return {"tensors": tensors, "array": np.arange(step, dtype=np.int16), "values": values}


@pytest.mark.parametrize("version", ["1"])
def test_a_golden_store_verifies_loads_and_resumes(location, version):
    shutil.copytree(ROOT / "tests/golden" / version, location)
    stillframe_command("verify", location)
    rows = [(row.step, row.tag, row.abandoned, row.meta) for row in stillframe.snapshots(location)]
    assert rows == [(1, "best", False, {"a": 1}), (3, None, True, {"a": 1}), (2, None, False, None)]
    for step in (1, 2, 3):
        assert_same(stillframe.load(location, step), state_at(step))

    state = state_at(0) | {"array": np.zeros(2, np.int16)}
    with stillframe.Checkpointer(location, state, keep=1) as ckpt:
        assert (ckpt.restore(), ckpt.extra) == (2, {"epoch": (1, 2)})
        ckpt.save(4)
    assert_same(state, state_at(2))
    assert random.random() == random.Random(2).random()
    assert steps_in(location) == [1, 3, 4]


def test_a_golden_store_of_two_ranks_loads_whole(location):
    shutil.copytree(ROOT / "tests/golden/1-ranks", location)
    stillframe_command("verify", location)
    assert [(row.status, row.ranks) for row in stillframe.snapshots(location)] == [
        ("ok", 2),
        ("diverged", 2),
    ]
    for rank in (0, 1):
        found = stillframe.load(location, rank=rank)
        assert found["sharded"].tolist() == torch.arange(15.0).reshape(5, 3).tolist()
        assert [weight.sum().item() for weight in found["replicas"]] == [1024, 2048]
        assert found["own"].item() == rank


def test_a_golden_store_that_shares_and_compresses_its_chunks(location):
    shutil.copytree(ROOT / "tests/golden/1-shared", location)
    stillframe_command("verify", location)
    for step, rank in itertools.product((2, 3), (0, 1)):
        found = stillframe.load(location, step, rank=rank)
        assert found["own"].tolist() == 4 * [10 * step + rank]
        for name, factor in zip("abcd", (1, 3, 5, 7), strict=True):
            assert_same(found["model"][name], (torch.arange(16384) * factor % 251 + 256).float())


def released_state(step, rank=0):
    frozen = (torch.arange(40000) % 251).float()
    own = np.full(4, 10 * step + rank)
    return {"frozen": frozen, "trained": torch.arange(64.0) * step, "own": own}


@pytest.mark.parametrize("kind", ["plain", "compressed", "incremental", "mirror", "ranks"])
def test_what_commit_67d9103_stored_opens_whole_and_trains_on(location, kind):
    shutil.copytree(ROOT / "tests/golden/67d9103" / kind, location)
    run = sorted(location.iterdir()) if kind == "mirror" else location
    stillframe_command("verify", "mirror:" + ",".join(map(str, run)) if kind == "mirror" else run)
    steps = [4] if kind == "plain" else [2, 3, 4]
    rows = [(row.step, row.meta, row.extra) for row in stillframe.snapshots(run)]
    assert rows == [(step, {"lr": 0.1}, {"step": step}) for step in steps]
    for step, rank in itertools.product(steps, range(2 if kind == "ranks" else 1)):
        assert_same(stillframe.load(run, step, rank=rank), released_state(step, rank))

    state = released_state(0)
    with stillframe.Checkpointer(run, state) as ckpt:
        assert ckpt.restore() == 4
        assert_same(state, released_state(4))
        ckpt.save(5)
    assert_same(stillframe.load(run, 5), released_state(4))
