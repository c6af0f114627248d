"""Snapshots whose parameters or optimizer state have turned non-finite."""

import json
import random

import pytest
import torch
from helpers import Job, assert_same, copy_of, steps_in, stillframe_command

import stillframe


def diverge(job):
    job.optim.param_groups[0]["lr"] = float("nan")


@pytest.mark.parametrize("keep", [1, 3])
def test_the_last_healthy_snapshot_stays_and_is_the_one_resumed(location, keep, caplog):
    job = Job()
    with stillframe.Checkpointer(location, job.state, every=1, keep=keep) as ckpt:
        for step in range(1, 10):
            if step == 4:
                healthy = copy_of(job.state)
                diverge(job)
            job.train()
            ckpt.step(step)
    assert "step 4 has diverged" in caplog.text
    rows = json.loads(stillframe_command("ls", "--json", location).stdout)
    diverged = [(step, "diverged") for step in range(10 - keep, 10)]
    assert [(row["step"], row["status"]) for row in rows] == [(3, "ok"), *diverged]
    stillframe_command("prune", "--keep", 1, location)
    assert steps_in(location) == [3, 9]

    job = Job(seed=1)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        assert ckpt.restore() == 3
        assert "passing over step 9" in caplog.text and "first in model/0.weight" in caplog.text
        assert_same(copy_of(job.state), healthy)
        assert ckpt.restore(9) == 9 and job.model[0].weight.isnan().all()


def test_a_run_with_nothing_healthy_never_starts_afresh(location):
    job = Job()
    with stillframe.Checkpointer(location, job.state) as ckpt:
        job.train().optim.state[job.model[3].bias]["exp_avg_sq"][2] = torch.inf
        ckpt.save(1)
        with pytest.raises(stillframe.DamagedError, match="1 non-finite value, the first in optim"):
            ckpt.restore()
    with stillframe.Checkpointer(location, job.state, check_finite=False) as ckpt:
        assert ckpt.restore() == 1
        ckpt.save(2)
    assert [row.status for row in stillframe.snapshots(location)] == ["diverged", "ok"]


def test_what_is_non_finite_by_design_marks_nothing(location):
    job = Job()
    job.model.mask = torch.nn.Parameter(torch.full([9], -torch.inf), requires_grad=False)
    job.model.register_buffer("least", torch.tensor(torch.inf))
    state = job.state | {"losses": torch.full([4], torch.nan)}
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.save(1, {"best": float("inf")})
        assert ckpt.restore() == 1
        ckpt.save(2)
    stillframe.save(torch.nn.Parameter(torch.full([4], torch.nan)), location, 3)
    assert [row.status for row in stillframe.snapshots(location)] == ["ok"] * 3


@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "complex64"],
)
def test_the_count_is_exact_for_any_bits(location, dtype):
    rng, dtype = random.Random(dtype), getattr(torch, dtype)
    torch.manual_seed(0)
    sizes = [1, 3, 7, 33, *(rng.randrange(1, 2000) for _ in range(20)), 2**20 + 5]
    weights = [torch.nn.Parameter(torch.zeros(size, dtype=dtype), False) for size in sizes]
    with stillframe.Checkpointer(location, {"w": weights}) as ckpt:
        for weight in weights:
            weight.data.view(torch.uint8).random_()
        ckpt.save(1)
    reals = (torch.view_as_real(w) if w.is_complex() else w.double() for w in weights)
    count = sum(int((~real.isfinite()).sum()) for real in reals)
    assert stillframe.snapshots(location)[0].problem.startswith(f"{count} non-finite values")
