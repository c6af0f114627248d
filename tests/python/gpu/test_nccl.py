"""Two NCCL ranks on one GPU: a job under two supervisors, and collectives that are aborted."""

import os
import sys

import pytest
from helpers import python_command, run, steps_in
from machines import ONE_GPU, Machine, free_port
from settings import SUPPORT

import stillframe


def start(directory, stack, kill_at, **variables):
    directory.mkdir()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    job = [SUPPORT / "nccl_job.py", stack, directory, kill_at]
    return [
        Machine(
            directory / f"log-{n}",
            ["--memory-every=1", *torchrun, f"--node-rank={n}", *job],
            NCCL_HOSTID=f"rank-{n}",
            **ONE_GPU | variables,
        )
        for n in range(2)
    ]


def assert_same_bits(tmp_path, killed, alone):
    try:
        for machine in (*killed, *alone):
            machine.ends_with(0)
    finally:
        for machine in (*killed, *alone):
            machine.kill()
    for name in ("bits-0", "bits-1"):
        assert (tmp_path / "killed" / name).read_text() == (tmp_path / "alone" / name).read_text()


@pytest.mark.parametrize("stack", ["ddp", "fsdp", "trainer", "lightning", "lightning-fsdp"])
def test_two_supervisors_restart_together_and_end_on_the_same_bits(tmp_path, stack):
    killed, alone = start(tmp_path / "killed", stack, 14), start(tmp_path / "alone", stack, 0)
    assert_same_bits(tmp_path, killed, alone)
    assert [len(machine.events("restarting")) for machine in killed] == [1, 1]
    assert killed[0].events("failed")[0]["machine"] == 1
    assert 10 <= killed[0].events("resumed")[0]["step"] <= 14


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_a_new_machine_resumes_from_its_peer_and_ends_on_the_same_bits(tmp_path, stack):
    killed = start(tmp_path / "killed", stack, 14, WITH_ITS_MACHINE="1")
    alone = start(tmp_path / "alone", stack, 0)
    killed[1].ends_with(-9).start()
    assert_same_bits(tmp_path, killed, alone)
    (resumed,) = killed[1].events("resumed")
    assert resumed["from"] == "peer" and 11 <= resumed["step"] <= 14


ABORTED = """
import datetime, os, sys, threading, time, torch, stillframe
import torch.distributed as dist
from ranks import on_ranks

location, how, when = sys.argv[1:]

def main(rank):
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(0)
    patience = datetime.timedelta(seconds=3 if how == "watchdog" else 600)
    nccl = dist.new_group(backend="nccl", timeout=patience)
    weights = torch.ones(2**20, device="cuda")
    dist.all_reduce(weights, group=nccl)
    ckpt = stillframe.Checkpointer(location, {"w": weights}, every=1, keep=None, timeout_seconds=8)
    ckpt.step(1)
    ckpt.wait()
    if rank == 0:
        # Rank 1 never joins, so this sum is wrong, and finite.
        dist.all_reduce(weights, group=nccl)
        if how == "job":
            threading.Timer(3, nccl.abort).start()
        if when == "before the call":
            torch.cuda.synchronize()
    try:
        ckpt.step(2)
        ckpt.wait()
    except stillframe.RanksError as error:
        return str(error)

def leave(rank):
    with open(f"{location}-{rank}", "w") as file:
        file.write(str(main(rank)))
    os._exit(0)

try:
    on_ranks(2, leave)
except FileNotFoundError:
    pass
"""


@pytest.mark.parametrize("when", ["before the call", "after the call"])
@pytest.mark.parametrize("how", ["watchdog", "job"])
def test_a_step_that_used_an_aborted_collective_is_not_stored(location, how, when):
    # The watchdog is to abort without ending the process, and without a minute's wait for a dump.
    watchdog = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }
    path = {"PYTHONPATH": os.pathsep.join([str(SUPPORT), *sys.path])}
    result = run(
        python_command(ABORTED, location, how, when), env=os.environ | ONE_GPU | watchdog | path
    )
    said = location.with_name("run-0").read_text()
    assert "may hold garbage" in said, result.stderr
    assert said.startswith(
        "step 2 is not saved" if when == "before the call" else "cannot save step 2"
    )
    assert steps_in(location) == [1]
    assert stillframe.load(location)["w"].unique().tolist() == [2]
