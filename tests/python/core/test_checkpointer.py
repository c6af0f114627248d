"""The order of calls, the schedule, retention, and the mistakes that are refused."""

import argparse
import dataclasses
import pathlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import Job, assert_same, copy_of, end_lease, run_python, steps_in

import stillframe
from stillframe import Checkpointer


def counter():
    return {"n": torch.zeros(1)}


def count(location, steps, **options):
    """Continues a run whose state is its step, and returns the step that it resumed from."""
    state = counter()
    with Checkpointer(location, state, **({"every": 1} | options)) as ckpt:
        done = ckpt.restore()
        for step in range(done + 1, steps + 1):
            state["n"] += 1
            ckpt.step(step)
    return done


def test_saving_changes_nothing_about_training(location):
    expected, job = copy_of(Job().train(5).state), Job()
    with Checkpointer(location, job.state, every=1) as ckpt:
        assert (ckpt.restore(), ckpt.resumed, ckpt.extra) == (0, False, {})
        for step in range(1, 6):
            job.train()
            ckpt.step(step)
    assert_same(copy_of(job.state), expected)


def test_a_snapshot_holds_the_state_at_the_call(location):
    state = {"big": torch.zeros(2**24), "log": [0]}
    with Checkpointer(location, state, every=1, keep=None, staging_bytes=2**23) as ckpt:
        for step in (1, 2, 3):
            ckpt.step(step)
            state["big"] += 1
            state["log"][0] += 1
    for step in (1, 2, 3):
        loaded = stillframe.load(location, step)
        assert loaded["log"] == loaded["big"].unique().tolist() == [step - 1]
    assert ckpt.stats()["staging_bytes"] <= 2**23


def test_every_and_retention(location):
    with Checkpointer(location, counter(), every=5, keep=2, keep_every=20) as ckpt:
        taken = [step for step in range(1, 58) if ckpt.step(step)]
    assert taken == list(range(5, 58, 5))
    assert steps_in(location) == [20, 40, 55, 57]


@pytest.mark.parametrize("every", ["auto", 7])
def test_the_steps_that_keep_every_names_are_taken(location, every):
    count(location, 35, every=every, keep=1, keep_every=10)
    assert steps_in(location)[:3] == [10, 20, 30]


def test_auto_saves_soon_after_the_start_and_then_within_its_budget(location):
    with Checkpointer(location, counter()) as ckpt:
        assert ckpt.step(1)
        stats = ckpt.stats()
        assert stats["interval_seconds"] >= 99 * stats["blocked_seconds"] > 0


def test_repeating_a_step_does_nothing_and_lowering_it_raises(location):
    with Checkpointer(location, counter(), every=1) as ckpt:
        assert (ckpt.step(np.int64(5)), ckpt.step(torch.tensor(5))) == (True, False)
        with pytest.raises(stillframe.UsageError, match="step 4 comes before step 5"):
            ckpt.step(4)
        ckpt.save(5).wait()
    assert (steps_in(location), ckpt.stats()["committed"]) == ([5], 2)


def test_extra_comes_back_and_carries_forward(location):
    extra = {"best": float("inf"), "epoch": (1, np.float32(2))}
    with Checkpointer(location, counter(), every=2) as ckpt:
        ckpt.step(1, extra)
        ckpt.step(2)
        with pytest.raises(stillframe.UsageError, match=r"extra/loss: .*\.item\(\)"):
            ckpt.step(3, {"loss": torch.ones(1)})
    with Checkpointer(location, counter()) as ckpt:
        assert (ckpt.restore(), ckpt.resumed) == (2, True)
        ckpt.save(3)
    assert_same([ckpt.extra, stillframe.snapshots(location)[-1].extra], [extra, extra])


def test_extra_is_read_again_at_each_snapshot_and_checked_at_once(location):
    with Checkpointer(location, counter(), every=5) as ckpt:
        ckpt.extra["best"] = 1.0
        with pytest.raises(stillframe.UsageError, match="extra/hook"):
            ckpt.step(1, {"hook": print})
        ckpt.save(1)
    assert stillframe.snapshots(location)[0].extra == {"best": 1.0}


def test_a_tag_moves_and_shields_its_snapshot(location):
    state = counter()
    with Checkpointer(location, state, keep=1) as ckpt:
        for step in range(1, 6):
            state["n"] += 1
            ckpt.save(step, tag="best" if step in (1, 3) else None)
        assert (ckpt.restore(tag="best"), state["n"].item()) == (3, 3)
    assert [(row.step, row.tag) for row in stillframe.snapshots(location)] == [
        (3, "best"),
        (5, None),
    ]
    with pytest.raises(stillframe.NotFoundError, match='tagged "bets"'):
        stillframe.load(location, tag="bets")


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    data: pathlib.Path = pathlib.Path("a b")


@pytest.mark.parametrize(
    "meta", [Config(), argparse.Namespace(**vars(Config())), {"rate": 0.1, "data": "a b"}], ids=type
)
def test_meta_is_recorded(location, meta):
    count(location, 1, meta=meta)
    assert stillframe.snapshots(location)[0].meta == {"rate": 0.1, "data": "a b"}


def test_writing_to_a_run_needs_restore_or_fresh(location):
    count(location, 2)
    for write in (Checkpointer.step, Checkpointer.save):
        with pytest.raises(stillframe.UsageError, match=r"restore\(\).*fresh=True"):
            write(Checkpointer(location, counter()), 3)
    assert steps_in(location) == [1, 2]


def test_starting_over_deletes_nothing_and_is_what_resumes(location):
    count(location, 9, keep=2)
    assert count(location, 3, keep=1, fresh=True) == 0
    rows = stillframe.snapshots(location)
    assert [(row.step, row.abandoned) for row in rows] == [(8, True), (9, True), (3, False)]
    assert count(location, 3) == 3


def test_rolling_back_spares_the_later_steps(location):
    count(location, 5, keep=3)
    with Checkpointer(location, counter(), keep=1) as ckpt:
        assert ckpt.restore(3) == 3
        ckpt.save(4)
    assert steps_in(location) == [4, 5, 4]
    with pytest.raises(stillframe.NotFoundError, match="no snapshot of step 77"):
        Checkpointer(location, counter()).restore(77)


def test_a_checkpointer_that_only_restores_disturbs_nobody(location):
    count(location, 2)
    files = sorted(location.iterdir())
    assert count(location, 2, keep=1) == 2
    assert sorted(location.iterdir()) == files


def test_a_new_checkpointer_closes_the_old_one(location):
    old = Checkpointer(location, counter())
    pending = old.save(1)
    assert Checkpointer(f"{location}/", counter()).restore() == 1
    pending.wait()
    with pytest.raises(stillframe.UsageError, match="closed"):
        old.step(2)


def test_an_old_job_stops_when_another_takes_over(location):
    old = Checkpointer(location, counter(), keep=1)
    old.save(1).wait()
    with pytest.raises(stillframe.UsageError, match="a Checkpointer is writing"):
        stillframe.save({}, location, 2)
    end_lease(location)
    run_python("import stillframe, sys; stillframe.save({}, sys.argv[1], 2)", location)
    with pytest.raises(stillframe.SupersededError, match="another job"):
        old.save(3).wait()
    assert steps_in(location) == [1, 2]


def test_an_exception_in_the_block_keeps_what_was_saved(location):
    with pytest.raises(KeyError), Checkpointer(location, counter()) as ckpt:
        ckpt.save(1)
        raise KeyError
    assert steps_in(location) == [1]


def test_save_adds_to_a_run_and_prunes_nothing(location):
    for step in (5, 6, 7, 8, 2):
        stillframe.save({"step": step}, location, step=step)
    assert steps_in(location) == [5, 6, 7, 8, 2]
    assert (stillframe.load(location), stillframe.load(location, 6)) == ({"step": 2}, {"step": 6})


def test_saving_a_lower_step_never_costs_the_later_ones(location, caplog):
    count(location, 6)
    stillframe.save(counter(), location, 4)
    assert "step 4 comes before step 6" in caplog.text
    assert count(location, 8, keep=1) == 4
    assert steps_in(location) == [5, 6, 8]


def test_a_tag_that_the_run_left_behind_loads_with_a_warning(location, caplog):
    stillframe.save(counter(), location, 9, tag="best")
    count(location, 1, fresh=True)
    stillframe.load(location, tag="best")
    assert "step 9, which the run has since left behind" in caplog.text


def test_threads_take_turns(location):
    with Checkpointer(location, Job().state) as ckpt, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ckpt.save(1).wait(), range(40)))
    assert ckpt.stats()["committed"] == 40


@pytest.mark.parametrize("saved_step", [1, 2, 3])
def test_a_signal_handler_may_save_in_the_middle_of_a_step(location, saved_step):
    class Interrupting(torch.nn.Linear):
        def state_dict(self):
            if pending_signals:
                signal.raise_signal(pending_signals.pop())
            return super().state_dict()

    pending_signals = [signal.SIGUSR2]
    before = signal.signal(signal.SIGUSR2, lambda *_: ckpt.save(saved_step).wait())
    with Checkpointer(location, {"model": Interrupting(1, 1)}, every=1) as ckpt:
        ckpt.step(2)
    signal.signal(signal.SIGUSR2, before)
    assert steps_in(location) == {1: [1, 2], 2: [2], 3: [3]}[saved_step]


def test_load_is_safe_beside_a_job_that_prunes(location):
    count(location, 1)
    job = threading.Thread(target=count, args=(location, 150), kwargs={"keep": 1})
    job.start()
    seen = []
    while job.is_alive():
        seen.append(stillframe.load(location)["n"].item())
        assert {row.status for row in stillframe.snapshots(location)} <= {"ok"}
    assert seen == sorted(seen) and len(set(seen)) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every is 0"),
        ({"every": 1.5}, "every is 1.5"),
        ({"every": True}, "every is True"),
        ({"keep": 0}, "keep is 0"),
        ({"keep_every": -1}, "keep_every is -1"),
        ({"copies": 0}, "copies is 0"),
        ({"copies": 2}, "copies need several"),
        ({"compress": "zstd"}, "compress is 'zstd'"),
        ({"every": "10 parsecs"}, 'a time such as "10m"'),
        ({"every": "0s"}, "every is '0s'"),
        ({"every": "10m\0"}, "every is"),
        ({"overhead": 1}, "overhead is 1"),
        ({"overhead": "100%"}, "overhead is '100%'"),
        ({"daily_bytes": "lots"}, 'a size such as "2GB"'),
        ({"state": {"epoch": 3}}, "bare int.*extra"),
        ({"state": {"best": np.float32(1)}}, "bare float32.*extra"),
        ({"state": torch.nn.Linear(1, 1)}, "Pass a dict"),
        ({"location": []}, "empty list"),
        ({"location": 5}, "not a path"),
        ({"location": "a\0b"}, "zero byte"),
        ({"location": ""}, "empty"),
    ],
    ids=str,
)
def test_mistakes_are_refused_early(location, options, message):
    with pytest.raises(stillframe.UsageError, match=message):
        Checkpointer(**({"location": location, "state": counter()} | options))
    assert not location.exists()


@pytest.mark.parametrize(
    "address", ["sf:/host/run", "s3:/bucket/run", "s3//bucket/run", "hdfs://host/run"]
)
def test_an_address_is_not_taken_for_a_path(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stillframe.Error, match=address):
        Checkpointer(address, counter())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tag", ["", "a\nb", "x" * 256, "\ud800", 5], ids=range(5))
def test_a_bad_tag_is_refused_and_the_run_goes_on(location, tag):
    with Checkpointer(location, counter()) as ckpt:
        with pytest.raises(stillframe.UsageError, match="tag"):
            ckpt.save(1, tag=tag)
        ckpt.save(1)
    assert steps_in(location) == [1]


def test_reading_a_missing_run_creates_nothing(location):
    for read in (stillframe.load, stillframe.snapshots):
        with pytest.raises(stillframe.NotFoundError, match=location.name):
            read(location)
    assert not location.exists()


def test_whatever_alone_changes_between_two_snapshots_is_seen(location):
    memory = torch.arange(64, dtype=torch.int32)
    square = memory[:16].view(4, 4)
    versions = [{"a": square}, {"a": memory[16:32].view(4, 4)}, {"a": square}, {"a": square.t()}]
    versions += [{"a": square.view(torch.float32).t()}, {"a": square[:3]}, {"b": square[:3]}]
    state = {"held": {}}
    with stillframe.Checkpointer(location, state) as ckpt:
        for step, state["held"] in enumerate(versions):
            ckpt.save(step)
            ckpt.wait()
            assert_same(stillframe.load(location), state)
