"""A real server that is killed, frozen, drained or out of room while a job saves."""

import contextlib
import random
import signal
import subprocess
import threading

import pytest
import torch
from helpers import assert_same, steps_in, stillframe_command
from serving import ALICE, eventually
from settings import COMMAND, LONG
from valve import Valve

import stillframe
from stillframe import Checkpointer

MIB = 2**20


def written(server):
    return server.metric("bytes_total", 'direction="write"')


@pytest.fixture
def valve_to(monkeypatch):
    """It lets the first of a snapshot's transfers through, and stops the second halfway."""
    monkeypatch.setenv("STILLFRAME_STREAMS", "1")
    with contextlib.ExitStack() as valves:
        yield lambda server: valves.enter_context(contextlib.closing(Valve(server, 12 * MIB)))


def await_first_transfer(server):
    """The second begins only when the client has had the answer to the first."""
    eventually(lambda: written(server) > MIB and server.metric("slots_in_use"))


def test_no_server_is_an_error_and_never_a_fresh_start(serve, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    server = serve()
    ckpt = Checkpointer(server.url(), {})
    server.stop()
    with pytest.raises(stillframe.UnreachableError, match=r"after 4 s: Connection refused"):
        ckpt.restore()
    with pytest.raises(stillframe.UnreachableError, match=r"refused.*stillframe serve"):
        stillframe.load(server.url())


def test_a_server_that_hangs_up_at_the_start_gets_four_tries(serve, valve_to, caplog):
    valve = valve_to(serve())
    valve.hang_ups = 2
    stillframe.save({"x": 1}, valve.url)
    assert caplog.text.count("Trying again") == 1
    valve.hang_ups = 10
    with pytest.raises(stillframe.UnreachableError, match="Check the address"):
        stillframe.load(valve.url)
    assert valve.hang_ups == 6


def test_kills_at_seeded_moments_cost_no_snapshot(serve, monkeypatch):
    monkeypatch.setenv("STILLFRAME_STREAMS", "2")
    server, rng, weights = serve(), random.Random(0), torch.zeros(8 * MIB)
    with Checkpointer(server.url(), {"weights": weights}, every=1, keep=1) as ckpt:
        for step in range(1, 201 if LONG else 21):
            weights.fill_(step)
            ckpt.step(step)
            threading.Event().wait(rng.random() * 0.06)
            server.stop()
            server.start()
            ckpt.wait()
            assert ckpt.stats()["durable_step"] == step
            assert_same(stillframe.load(server.url())["weights"], weights)
    assert steps_in(server.url()) == [step]
    assert not list(server.drive.rglob("*.part"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fixed_schedule_raises_when_the_server_stays_away(serve, monkeypatch, number):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    server = serve()
    with Checkpointer(server.url(), {"weights": torch.ones(4 * MIB)}, every=1) as ckpt:
        ckpt.save(1)
        ckpt.wait()  # for the pruning too, which would sit out a timeout of its own
        server.process.send_signal(number)
        ckpt.step(2)
        with pytest.raises(stillframe.UnreachableError, match=r"after 4 s.*Step 1 is intact"):
            ckpt.step(3)
        server.stop()
        server.start()
        ckpt.save(3)
    assert steps_in(server.url()) == [1, 3]


class Training:
    """Its server goes away after the Checkpointer has connected, and before its first step."""

    def __init__(self, server, has_saved=False, **options):
        self.ckpt, self.steps = Checkpointer(server.url(), {"w": torch.ones(9)}, **options), 0
        self.ckpt.restore()
        if has_saved:
            self.ckpt.save(0).wait()
        server.stop()

    def until(self, condition):
        def step():
            self.steps += 1
            self.ckpt.step(self.steps)
            return condition(self.ckpt.stats())

        eventually(step)


@pytest.mark.parametrize("has_saved", [False, True])
def test_auto_trains_through_an_outage_and_then_retakes(serve, monkeypatch, caplog, has_saved):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    server = serve()
    training = Training(server, has_saved)
    training.until(lambda stats: stats["dropped"])
    dropped_at = training.steps
    training.until(lambda stats: training.steps > dropped_at + 150)
    assert training.ckpt.stats()["stalled_seconds"] < 1
    assert dropped_at > 10 if has_saved else dropped_at == 1
    assert (
        "lost touch" in caplog.text
    ) == has_saved and "Training goes on for up to" in caplog.text
    server.start()
    training.until(lambda stats: stats["committed"] > has_saved)
    training.ckpt.close()
    assert training.ckpt.stats()["dropped"] == 1
    assert steps_in(server.url())[has_saved] > dropped_at + 150


def test_auto_raises_at_its_limit(serve, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    training = Training(serve(), outage_seconds=6)
    with pytest.raises(stillframe.UnreachableError, match="outage_seconds is 6"):
        training.until(lambda stats: False)
    with pytest.raises(stillframe.UnreachableError, match=r"step 1 is not in.*was away"):
        training.ckpt.close()


def test_a_step_that_the_server_lost_is_retaken(serve, valve_to, caplog):
    server = serve()
    valve = valve_to(server)
    with Checkpointer(valve.url, {"weights": torch.ones(6 * MIB)}, every=5) as ckpt:
        ckpt.step(5)
        await_first_transfer(server)
        server.stop()
        valve.open()
        (part,) = server.drive.rglob("*.data.sf.part")
        size = part.stat().st_size
        with part.open("wb") as file:
            file.truncate(size)
        server.start()
        ckpt.wait()
        assert ckpt.step(6)
    assert steps_in(server.url()) == [6] and "lost power" in caplog.text


def test_sigterm_lets_the_snapshot_under_way_finish_and_takes_no_other(serve, valve_to, caplog):
    server = serve()
    valve = valve_to(server)
    with Checkpointer(valve.url, {"weights": torch.ones(6 * MIB)}, keep=1) as ckpt:
        pending = ckpt.save(1)
        await_first_transfer(server)
        assert list(server.drive.rglob("*.data.sf.part"))
        server.process.terminate()
        eventually(lambda: server.get("/healthz")[0] == 503)
        valve.open()
        pending.wait()
        assert "lost touch" not in caplog.text
        ckpt.save(2)
        assert server.process.wait(timeout=50) == 0
        assert steps_in(server.drive / "default/run") == [1]
        server.start()
    assert steps_in(server.url()) == [2]


def test_an_idle_job_is_let_go_and_comes_back_without_a_word(serve, caplog):
    server = serve("--timeout", "1")
    with Checkpointer(server.url(), {"weights": torch.ones(9)}) as ckpt:
        ckpt.save(1).wait()
        server.assert_nothing_is_held()
        ckpt.save(2)
    assert steps_in(server.url()) == [1, 2] and not caplog.text


def test_what_an_outage_left_does_not_take_the_next_snapshots_room(serve, valve_to, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    server = serve(keys=[f"{ALICE} quota=30M"], key=ALICE)
    valve = valve_to(server)
    with Checkpointer(valve.url, {"weights": torch.ones(6 * MIB)}) as ckpt:
        pending = ckpt.save(1)
        await_first_transfer(server)
        server.stop()
        valve.open()
        with pytest.raises(stillframe.UnreachableError, match="after 4 s"):
            pending.wait()
        assert list(server.drive.rglob("*.data.sf.part"))
        server.start()
        assert server.metric("snapshot_age_seconds") > 3
        ckpt.save(2)
    assert steps_in(server.url()) == [2]


def test_a_drive_that_goes_from_under_the_server_is_no_new_run(serve):
    server = serve()
    assert "new, empty store" in server.log()
    stillframe.save([1], server.url())
    server.drive.rename(server.drive.with_name("elsewhere"))
    with pytest.raises(stillframe.Error, match="unmounted, moved or replaced"):
        Checkpointer(server.url(), {})
    assert not server.drive.exists()


@pytest.mark.parametrize("by_option", [False, True])
def test_a_server_short_of_descriptors_is_only_slower(serve, by_option):
    server = serve("--max-open=24") if by_option else serve(prefix=["prlimit", "--nofile=64"])
    stillframe_command("bench", server.url(), "--clients", "4", "--size", "64M")
    assert server.metric("errors_total", 'kind="overload"') and "ulimit -n" in server.log()


def test_a_frozen_client_does_not_hold_up_a_drain_and_an_interrupted_bench_cleans_up(serve):
    server = serve("--timeout", "600")
    bench = subprocess.Popen([COMMAND, "bench", server.url(), "--size", "8G"])
    eventually(lambda: written(server))
    bench.send_signal(signal.SIGSTOP)
    try:
        assert server.stop(signal.SIGTERM) == 0
        server.start()
    finally:
        bench.send_signal(signal.SIGCONT)
    eventually(lambda: written(server))
    bench.terminate()
    assert bench.wait() == 1 and not list(server.drive.rglob("*.sf*"))
