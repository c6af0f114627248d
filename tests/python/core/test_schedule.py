"""The schedule on a real clock. tests/checkpointer has its arithmetic."""

import itertools
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
from helpers import steps_in
from serving import eventually
from valve import Valve

from ranks import on_ranks
from stillframe import Checkpointer

MIB = 2**20


@pytest.mark.parametrize("every", ["10m", " 600 Seconds", timedelta(minutes=10)])
def test_before_its_time_a_duration_saves_nothing_and_says_what_is_at_risk(location, every):
    with Checkpointer(location, {"x": np.ones(9)}, every=every) as ckpt:
        assert not any(ckpt.step(step) for step in range(1, 8))
        stats = ckpt.stats()
        assert (stats["interval_seconds"], stats["interval_reason"]) == (600, "every")
        assert stats["at_risk_steps"] == 7 and stats["at_risk_seconds"] > 0
        ckpt.save(8).wait()
        assert (ckpt.stats()["at_risk_steps"], ckpt.stats()["at_risk_seconds"]) == (0, 0)
        ckpt.step(10)
        assert ckpt.stats()["at_risk_steps"] == 2
    with Checkpointer(location, {"x": np.ones(9)}, every=every) as ckpt:
        ckpt.step(ckpt.restore() + 3)
        assert ckpt.stats()["at_risk_steps"] == 3


def test_a_duration_comes_round(location):
    steps, start = itertools.count(1), time.monotonic()
    with Checkpointer(location, {"x": np.ones(9)}, every="100ms", keep=None) as ckpt:
        for _ in range(3):
            eventually(lambda: ckpt.step(next(steps)))
    assert time.monotonic() - start >= 0.3 and len(steps_in(location)) == 3


def test_a_daily_budget_counts_the_bytes_that_were_written(location):
    with Checkpointer(location, {"x": np.ones(MIB)}, daily_bytes="24 MiB") as ckpt:
        assert ckpt.step(1)
        ckpt.wait()
        assert not ckpt.step(2)
        stats = ckpt.stats()
    assert stats["interval_reason"] == "daily_bytes"
    assert stats["interval_seconds"] == pytest.approx(8 * 3600, rel=0.01)


def test_ranks_count_all_their_bytes_against_one_daily_budget(location):
    def interval(rank):
        state = {"x": np.ones(MIB if rank == 1 else 1)}
        with Checkpointer(location, state, daily_bytes="24 MiB") as ckpt:
            ckpt.step(1)
            ckpt.wait()
            ckpt.step(2)
            return ckpt.stats()["interval_seconds"]

    assert on_ranks(2, interval) == pytest.approx([8 * 3600] * 2, rel=0.02)


def test_auto_backs_off_from_a_slow_store_without_waiting_and_then_returns(serve):
    valve, state = Valve(serve(), MIB), {"x": np.ones(MIB)}
    steps, options = itertools.count(1), {"overhead": "90%", "daily_bytes": "1000 PB"}
    with Checkpointer(valve.url, state, **options) as ckpt:
        assert ckpt.step(next(steps))
        held_until = time.monotonic() + 0.5
        while time.monotonic() < held_until:
            assert not ckpt.step(next(steps))
            time.sleep(0.01)
        valve.open()
        ckpt.wait()
        ckpt.step(next(steps))
        slow = ckpt.stats()
        assert slow["interval_seconds"] >= 1

        def has_returned():
            ckpt.step(next(steps))
            return ckpt.stats()["interval_seconds"] < slow["interval_seconds"] / 2

        eventually(has_returned)
    valve.close()


def test_auto_makes_way_for_another_job_on_the_server(serve):
    server, steps, done = serve(), itertools.count(1), threading.Event()

    def other_job():
        weights = np.ones(MIB // 8)
        with Checkpointer(server.url("other"), {"x": weights}, preemption=False) as other:
            for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                weights += 1
                other.save(step).wait()

    def reason_is(reason):
        ckpt.step(next(steps))
        return ckpt.stats()["interval_reason"] == reason

    thread = threading.Thread(target=other_job)
    with Checkpointer(server.url(), {"x": np.ones(9)}, overhead=0.9, daily_bytes="1PB") as ckpt:
        eventually(lambda: reason_is("store"))
        thread.start()
        try:
            eventually(lambda: reason_is("server"))
        finally:
            done.set()
            thread.join()
        eventually(lambda: reason_is("store"))
