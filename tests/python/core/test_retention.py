"""What a run keeps, under default settings, across jobs, and when space or time runs out."""

import os
import shutil
import time

import numpy as np
import pytest
import torch
from helpers import Job, assert_same, run_python, steps_in
from serving import ALICE
from settings import ROOT

import stillframe
from ranks import on_ranks
from stillframe import Checkpointer

MIB = 2**20


def train(location, last, state=None, pause=0, skip=(), **options):
    state = {"x": np.zeros(9)} if state is None else state
    with Checkpointer(location, state, **{"every": 1} | options) as ckpt:
        for step in range(ckpt.restore(skip=skip) + 1, last + 1):
            if "x" in state:
                state["x"][:] = step
            time.sleep(pause)
            ckpt.step(step)
    return ckpt.stats()


def test_by_default_a_run_keeps_its_two_newest_and_a_few_from_long_before(location):
    stepped_at = [time.time()]
    for last in (20, 40, 60):
        with Checkpointer(location, {"x": np.zeros(9)}, every=1) as ckpt:
            for step in range(ckpt.restore() + 1, last + 1):
                time.sleep(0.01)
                stepped_at.append(time.time())
                ckpt.step(step)
    *older, before, newest = steps_in(location)
    assert (before, newest) == (59, 60) and 1 <= len(older) <= 3
    assert time.time() - stepped_at[older[0]] >= (time.time() - stepped_at[0]) / 3
    train(location, 61, keep=3)
    assert steps_in(location) == [59, 60, 61]


@pytest.mark.parametrize(("quota", "counts"), [("9M", {2}), ("11M", {3}), ("99M", {3, 4, 5})])
def test_older_snapshots_stay_only_while_two_more_would_fit(serve, quota, counts):
    server = serve(keys=[f"{ALICE} quota={quota}"], key=ALICE)
    stats = train(server.url(), 12, {"x": np.zeros(2 * MIB // 8)}, pause=0.01)
    assert len(steps_in(server.url())) in counts and stats["committed"] == 12


@pytest.mark.parametrize("ranks", [1, 2])
def test_older_snapshots_go_at_once_for_a_write_that_finds_no_space(serve, ranks):
    server = serve(keys=[f"{ALICE} quota=24M"], key=ALICE)

    def main(rank):
        state = {"x": np.zeros(4 * MIB // 8 // ranks)}
        with Checkpointer(server.url(), state) as ckpt:
            for step in (1, 2, 3):
                state["x"][:] = step
                ckpt.save(step)
            ckpt.wait()
            assert steps_in(server.url()) == [1, 2, 3]
            state["x"] = np.ones(14 * MIB // 8 // ranks)
            ckpt.save(4)

    on_ranks(ranks, main)
    assert steps_in(server.url()) == [3, 4]


def test_lowering_keep_gets_a_full_store_going_again(serve):
    server, state = serve(keys=[f"{ALICE} quota=7M"], key=ALICE), {"x": np.zeros(2 * MIB // 8)}
    with pytest.raises(stillframe.Error, match="lower keep=3"):
        train(server.url(), 4, state, keep=3)
    train(server.url(), 6, state, keep=2)
    assert steps_in(server.url()) == [5, 6]


def test_a_location_too_small_for_one_snapshot_is_refused_at_the_first_step(serve):
    server = serve(keys=[f"{ALICE} quota=1M"], key=ALICE)
    ckpt = Checkpointer(server.url(), {"x": np.zeros(MIB)}, every=5000)
    with pytest.raises(stillframe.Error, match=r"no space left \(a snapshot needs 8.4 MB"), ckpt:
        ckpt.step(1)


def test_a_key_that_only_reads_is_refused_at_the_first_step_and_may_restore(serve):
    reader = "alice:" + "c3" * 32
    server = serve(keys=[ALICE, f"{reader} read-only"], key=ALICE)
    train(server.url(), 2)
    os.environ["STILLFRAME_KEY"] = reader
    with Checkpointer(server.url(), {"x": np.zeros(9)}, every=5000) as ckpt:
        assert ckpt.restore() == 2
        with pytest.raises(stillframe.DeniedError, match="step 3"):
            ckpt.step(3)


@pytest.mark.parametrize("later", [{}, {"keep": 1}, {"keep_every": 7}])
def test_a_later_job_leaves_the_milestones_of_an_earlier_one(location, later):
    train(location, 10, keep=1, keep_every=5)
    with Checkpointer(location, {"x": np.zeros(9)}, **later) as ckpt:
        ckpt.save(ckpt.restore())
    train(location, 20, **later)
    assert {5, 10} <= set(steps_in(location)) and len(steps_in(location)) <= 8


def test_the_default_leaves_what_an_earlier_job_was_told_to_keep(location):
    train(location, 9, keep=None)
    train(location, 30)
    assert steps_in(location)[:9] == list(range(1, 10)) and len(steps_in(location)) <= 14
    train(location, 31, keep=2)
    assert steps_in(location) == [30, 31]


@pytest.mark.parametrize("left_out", ["ema", "sched", "model/3"])
def test_the_last_snapshot_of_a_part_that_is_left_out_stays(location, left_out):
    job = Job()
    state = {"model": job.model, "ema": np.ones(3), "sched": {"rate": 0.1}}
    train(location, 4, state, keep=1)
    if left_out in state:
        del state[left_out]
    else:
        del job.model[3]
    for last in (8, 12):
        train(location, last, state, skip=["model/3.weight", "model/3.bias"] * (last == 8), keep=1)
        assert steps_in(location) == [4, last]


def test_so_it_does_in_a_store_of_the_first_release(location):
    shutil.copytree(ROOT / "tests/golden/67d9103/incremental", location)
    train(location, 9, {"trained": torch.zeros(64)}, keep=1)
    assert steps_in(location) == [4, 9]


def diverge_again_and_again(location, width, times, keep):
    model = torch.nn.Linear(width, width, bias=False)
    with Checkpointer(location, {"model": model}, every=1, keep=keep) as ckpt:
        for _ in range(times):
            done = ckpt.restore()
            for step in range(done + 1, done + 5):
                model.weight.data += 1 if step == done + 1 else torch.nan
                ckpt.step(step)


@pytest.mark.parametrize("keep", [1, 2, "auto"])
def test_diverged_snapshots_do_not_pile_up(location, keep):
    diverge_again_and_again(location, 8, 6, keep)
    rows = stillframe.snapshots(location)
    assert [row.status for row in rows].count("diverged") <= 2
    assert [row.step for row in rows if row.status == "ok"][-1] == 6


def test_nor_do_they_fill_a_store_with_room_for_one_more_than_keep(serve):
    server = serve(keys=[f"{ALICE} quota=10M"], key=ALICE)
    diverge_again_and_again(server.url(), 1024, 3, keep=1)
    assert [row.step for row in stillframe.snapshots(server.url()) if row.status == "ok"] == [3]


def test_a_single_save_prunes_nothing_that_a_job_has_left(location):
    train(location, 12, pause=0.01)
    before = steps_in(location)
    for step in (13, 14, 15):
        stillframe.save({"x": np.zeros(9)}, location, step)
    assert steps_in(location) == [*before, 13, 14, 15]


@pytest.mark.parametrize("kind", ["directory", "mirror", "server"])
def test_a_purge_by_age_takes_nothing_that_the_two_newest_need(tmp_path, serve, kind):
    def files():
        return list(tmp_path.rglob("*.sf"))

    run = {"directory": tmp_path / "a", "mirror": [tmp_path / "a", tmp_path / "b"]}.get(kind)
    run = run or serve().url()
    state = {"frozen": np.random.default_rng(0).random(MIB), "x": np.zeros(9)}
    with Checkpointer(run, state, keep=2) as ckpt:
        for step in range(1, 8):
            state["x"] += 1
            ckpt.save(step), ckpt.wait()
            for path in files() if step == 5 else ():
                os.utime(path, (0, 0))
        assert ckpt.stats()["written_bytes"] < 20 * MIB
    for path in files():
        if path.stat().st_mtime == 0 and not path.name.startswith("attempt"):
            assert path.name.startswith("step-"), path
            path.unlink()
    assert_same(stillframe.load(run, 7), state)
    assert stillframe.load(run, 6)["x"][0] == 6


@pytest.mark.parametrize(
    ("start", "resumed"),
    [("Checkpointer(run, state, every=1000).restore(tag='early')", 2), ("", 1)],
)
def test_going_back_or_starting_over_holds_from_the_first_step(location, start, resumed):
    stillframe.save({"x": np.zeros(9)}, location, 1, tag="early")
    train(location, 30)
    code = f"""
        import os, sys, numpy as np, stillframe
        state = {{"x": np.zeros(9)}}
        ckpt = stillframe.Checkpointer(sys.argv[1], state, every=1000, fresh={not start})
        ckpt.step(ckpt.restore(tag={"early" if start else None!r}) + 1)
        os._exit(0)
    """
    run_python(code, location)
    with Checkpointer(location, {"x": np.zeros(9)}) as ckpt:
        assert ckpt.restore() == resumed
    assert stillframe.load(location, 30)["x"][0] == 30


def test_a_rollback_holds_for_all_ranks(location):
    def main(rank):
        train(location, 3, keep=3)
        with Checkpointer(location, {"x": np.zeros(9)}, every=1000) as ckpt:
            assert ckpt.step(ckpt.restore(1) + 1) and ckpt.stats()["durable_step"] == 2
            assert not ckpt.step(3)

    on_ranks(2, main)
    rows = stillframe.snapshots(location)
    assert [row.reason for row in rows if not row.abandoned] == ["schedule", "rollback", "end"]
