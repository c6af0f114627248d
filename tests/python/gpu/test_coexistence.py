"""What a job keeps beside stillframe: its GPU memory, and collectives that are under way."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import Job, assert_same, copy_of, python_command, run
from machines import ONE_GPU

import stillframe

MIB = 2**20
WIDE = 4096  # 400 MB of state


def free_bytes():
    gc.collect()  # An earlier test's tensors may linger in cycles.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("spare_bytes", [None, 300 * MIB])
def test_the_spare_is_taken_at_the_start_and_all_else_stays_the_jobs(location, spare_bytes):
    job = Job(width=WIDE, device="cuda", fused=True).train(2)
    stillframe.save(torch.ones(1, device="cuda"), location.with_name("load the kernels"))
    before = free_bytes()
    with stillframe.Checkpointer(location, job.state, every=1, spare_bytes=spare_bytes) as ckpt:
        left = free_bytes()
        assert before - left == ckpt.stats()["spare_bytes"] == (spare_bytes or 128 * MIB)
        for call in (lambda: ckpt.step(1), ckpt.fence, lambda: ckpt.save(2), ckpt.restore):
            call()
            # The driver's page tables for pinned memory take a little.
            assert torch.cuda.mem_get_info()[0] >= left - 16 * MIB
    assert free_bytes() >= before - 16 * MIB


def test_a_spare_that_does_not_fit_is_refused_at_the_start(location):
    state = Job(device="cuda").state
    with pytest.raises(stillframe.Error, match=r"has only .* free\. Lower spare_bytes"):
        stillframe.Checkpointer(location, state, spare_bytes=free_bytes() + 2**30)


def test_the_spare_that_the_stats_name_ends_the_wait(location):
    state = Job(width=WIDE, device="cuda").train().state
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.save(1)
    wanted = ckpt.stats()["spare_wanted_bytes"]
    assert wanted > 128 * MIB and ckpt.stats()["spare_would_save_seconds"] > 0
    with stillframe.Checkpointer(location, state, fresh=True, spare_bytes=wanted) as ckpt:
        ckpt.save(1)
    assert ckpt.stats()["spare_wanted_bytes"] == ckpt.stats()["spare_would_save_seconds"] == 0


def test_a_restore_comes_after_what_any_stream_has_queued(location):
    job = Job(device="cuda").train()
    expected = copy_of(job.state)
    weight = next(job.model.parameters()).data
    torch.zeros_like(weight).zero_()
    with stillframe.Checkpointer(location, job.state) as ckpt:
        ckpt.save(1).wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)
            weight.zero_()
        ckpt.restore()
    torch.cuda.synchronize()
    assert_same(copy_of(job.state), expected)


PENDING = """
import faulthandler, os, sys, time, torch, stillframe
import torch.distributed as dist
from helpers import Job, assert_same, copy_of
from ranks import on_ranks

def main(rank):
    faulthandler.dump_traceback_later(60, exit=True)
    # NCCL refuses two ranks on one GPU only if it takes their hosts for the same.
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(0)
    nccl, total = dist.new_group(backend="nccl"), torch.ones(2**20, device="cuda")
    dist.all_reduce(total, group=nccl)
    job = Job(width=4096, device="cuda", fused=True).train(2)
    copy_of(job.state)
    ckpt = stillframe.Checkpointer(sys.argv[1], job.state, every=1)
    torch.cuda.synchronize()

    # Rank 1 joins this collective only after rank 0 has come through every call.
    work = dist.all_reduce(total, group=nccl, async_op=True) if rank == 0 else None
    for step in (1, 2):
        ckpt.step(step)
        job.train()
    expected = copy_of(job.state)
    ckpt.save(3).wait()
    job.train()
    assert ckpt.restore() == 3
    restored = copy_of(job.state)
    ckpt.close()
    stillframe.save(job.state, f"{sys.argv[1]}-{rank}")
    assert rank == 1 or not work.is_completed()
    dist.barrier()
    (work or dist.all_reduce(total, group=nccl, async_op=True)).wait()
    assert total[0].item() == 4
    assert_same(restored, expected)

    held = torch.cuda.mem_get_info()[0]
    dist.barrier()
    stillframe.save({}, f"{sys.argv[1]}-later-{rank}")
    dist.barrier()
    assert torch.cuda.mem_get_info()[0] >= held + 128 * 2**20

on_ranks(2, main)
"""


def test_no_call_waits_for_a_collective_that_another_rank_has_yet_to_join(location):
    path = os.pathsep.join([str(Path(__file__).parents[1] / "support"), *sys.path])
    environment = os.environ | ONE_GPU | {"PYTHONPATH": path}
    result = run(python_command(PENDING, location), env=environment)
    assert "stay until a later call" in result.stderr
