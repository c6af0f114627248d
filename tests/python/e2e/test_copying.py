"""`cp` succeeds only with what was asked for, and never mixes two histories."""

import json
import subprocess

import numpy as np
import pytest
from helpers import steps_in
from helpers import stillframe_command as command
from settings import COMMAND
from valve import Valve

import stillframe


def train(location, *steps, resume=None, keep=None, tag=None):
    """One job. Its weights say which step they are of."""
    state = {"w": np.zeros(300_000)}
    with stillframe.Checkpointer(location, state, keep=keep) as ckpt:
        ckpt.restore() if resume is None else ckpt.restore(resume)
        for step in steps:
            state["w"][:] = step
            ckpt.save(step, tag=tag)


def history(location):
    return [row["step"] for row in stillframe.snapshots(location) if not row["abandoned"]]


def refused(source, copy, *options, words="has parted"):
    before = sorted(copy.iterdir())
    assert words in command("cp", source, copy, *options, status=1).stderr
    assert sorted(copy.iterdir()) == before


@pytest.fixture
def copy(location):
    train(location, 10, 20)
    command("cp", location, location.with_name("copy"))
    return location.with_name("copy")


@pytest.mark.parametrize("restarts", [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_runs_that_both_went_on_are_never_merged_even_once_pruned(location, copy, restarts):
    for place, count, first in zip((location, copy), restarts, (30, 35), strict=True):
        for job in range(count):
            train(place, first + 10 * job, keep=1)
    refused(location, copy)
    refused(copy, location)


def test_later_steps_of_the_job_that_a_copy_left_do_not_pass_for_its_past(location, tmp_path):
    copy = tmp_path / "copy"
    with stillframe.Checkpointer(location, {"w": np.zeros(300_000)}, keep=None) as ckpt:
        ckpt.save(10).wait()
        command("cp", location, copy)
        ckpt.save(20)
    train(copy, 50)
    refused(location, copy)
    refused(location, copy, "--step", 20)
    refused(copy, location)


def test_a_backup_follows_restarts_and_rollbacks(location, copy):
    for step in (30, 40, 50):
        train(location, step, keep=1)
    command("cp", location, copy)
    train(location, 60, 70)
    command("cp", location, copy)
    train(location, 65, resume=60)
    command("cp", location, copy)
    assert history(copy) == [10, 20, 50, 60, 65]
    assert stillframe.load(copy)["w"][0] == 65


def test_what_a_rollback_left_behind_never_comes_back_to_life(location, copy):
    train(location, 15, resume=10)
    command("cp", location, copy)
    command("prune", location, "--abandoned")
    train(location, 25)
    refused(location, copy, words="prune --abandoned")
    command("prune", copy, "--abandoned")
    command("cp", location, copy)
    assert history(copy) == [10, 15, 25]


def test_a_run_that_moved_on_in_its_copy_can_come_home(location, copy):
    train(copy, 30)
    command("cp", copy, location)
    assert history(location) == [10, 20, 30]


def test_a_pruned_step_comes_back_from_the_backup(location, copy):
    train(location, 30, keep=1)
    train(location, 40, keep=1)
    command("cp", copy, location, "--step", 10)
    assert history(location) == [10, 40]


def test_a_tag_or_step_that_would_load_something_else_is_refused(location, tmp_path):
    copy = tmp_path / "copy"
    train(location, 10, 20, tag="best")
    command("cp", location, copy)
    train(copy, 20, 30, resume=10, tag="best")
    refused(location, copy, "--tag", "best", words="would load instead")
    refused(location, copy, "--step", 20, words="would load instead")


def copy_while(meanwhile, source, server, *options, from_server=False):
    """Holds the copy up in its first snapshot."""
    valve = Valve(server, 2**20, from_server=from_server)
    ends = [valve.url, source] if from_server else [source, valve.url]
    process = subprocess.Popen(
        [COMMAND, "cp", "--json", *map(str, (*ends, *options))],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        assert valve.holding.wait(120)
        meanwhile()
        valve.open()
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
        valve.close()
    return process.returncode, output, errors


def test_a_copy_follows_a_job_that_prunes_what_it_was_about_to_read(location, serve):
    server = serve()
    train(location, 10, 20)
    status, output, _ = copy_while(lambda: train(location, 30, keep=1), location, server)
    assert (status, [row["step"] for row in json.loads(output)]) == (0, [10, 30])
    assert steps_in(server.url()) == [10, 30]


def test_a_step_that_is_pruned_before_it_is_read_is_a_failure(location, serve):
    server = serve()
    train(location, 10)
    train(location, 10)
    status, _, errors = copy_while(
        lambda: train(location, 30, keep=1), location, server, "--step", 10
    )
    assert status == 1
    assert "step 10 was pruned" in errors


def test_a_job_that_begins_at_the_destination_ends_the_copy(location, serve):
    server = serve()
    train(server.url(), 10)
    status, _, errors = copy_while(lambda: train(location, 1), location, server, from_server=True)
    assert status == 1
    assert "a job has begun" in errors
    assert steps_in(location) == [1]


def test_nothing_is_added_to_the_run_of_a_living_job(location, copy):
    train(location, 30, keep=1)
    with stillframe.Checkpointer(location, {"w": np.zeros(300_000)}, keep=None) as ckpt:
        ckpt.save(ckpt.restore() + 1).wait()
        ckpt.wait()
        assert "a job is writing there" in command("cp", copy, location, status=1).stderr
        assert steps_in(location) == [30, 31]
        ckpt.save(32).wait()
    command("cp", copy, location)
