"""One job never harms another. The lease's own rules are in the C tests."""

import signal
import subprocess

import numpy as np
import pytest
from helpers import python_command, steps_in, stillframe_command

import stillframe
from ranks import on_ranks
from stillframe import Checkpointer, SupersededError

JOB = """
import os, sys, time
import numpy as np, stillframe
with stillframe.Checkpointer(sys.argv[1], {"x": np.ones(9)}, every=1000) as ckpt:
    ckpt.save(ckpt.restore() + 1).wait()
    # A loader's worker, which outlives its parent for a while.
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    sys.stdin.read()
    ckpt.step(2)
"""


@pytest.fixture(params=["directory", "mirror", "server"])
def held(request, tmp_path, serve):
    """A run, and the job that has it. That makes no step until its input is closed."""
    places = {"directory": str(tmp_path / "a"), "mirror": f"mirror:{tmp_path}/a,{tmp_path}/b"}
    run = places.get(request.param) or serve().url()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(JOB, run), **pipes) as job:
        assert job.stdout.readline()
        yield run, job


def test_a_newcomer_may_restore_and_is_refused_before_it_writes(held):
    run, job = held
    with Checkpointer(run, {"x": np.zeros(9)}, every=1000) as ckpt:
        assert ckpt.restore() == 1
        with pytest.raises(SupersededError, match="another job is running there"):
            ckpt.step(2)
    job.stdin.close()
    assert job.wait(120) == 0
    assert [(row.step, row.attempt) for row in stillframe.snapshots(run)] == [(1, 1), (2, 1)]


def test_a_killed_job_on_this_machine_is_replaced_without_a_wait(held, caplog):
    run, job = held
    job.send_signal(signal.SIGKILL), job.wait()
    with Checkpointer(run, {"x": np.zeros(9)}) as ckpt:
        ckpt.step(ckpt.restore() + 1)
    assert steps_in(run) == [1, 2] and "silent" not in caplog.text


def test_a_run_can_be_removed_only_once_its_job_has_ended(held):
    run, job = held
    assert "a job is writing there" in stillframe_command("prune", run, "--all", status=1).stderr
    assert steps_in(run) == [1]
    job.send_signal(signal.SIGKILL), job.wait()
    assert "removed step 1" in stillframe_command("prune", run, "--all").stdout


@pytest.mark.parametrize("held", ["directory"], indirect=True)
def test_ranks_a_fresh_start_and_single_saves_are_refused_too(held):
    run, job = held

    def main(rank):
        with Checkpointer(run, {"x": np.zeros(9)}, fresh=True) as ckpt:
            ckpt.restore()
            with pytest.raises(SupersededError, match="another job is running there"):
                ckpt.step(1)

    on_ranks(2, main)
    with pytest.raises(SupersededError):
        stillframe.save({}, run, 5)
    job.stdin.close()
    assert job.wait(120) == 0 and steps_in(run) == [1, 2]


def test_a_save_with_no_step_replaces_its_like_and_never_rewinds_a_run(location):
    for value in (1, 2):
        stillframe.save({"x": value}, location)
    assert stillframe.load(location) == {"x": 2}
    stillframe.save({"x": 3}, location, 300)
    files = sorted(location.iterdir())
    with pytest.raises(stillframe.UsageError, match="has reached step 300"):
        stillframe.save({"x": 4}, location)
    assert sorted(location.iterdir()) == files
    stillframe.save({"x": 5}, location, 0)
    assert stillframe.load(location) == {"x": 5}
