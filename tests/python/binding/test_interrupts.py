"""Ctrl-C. A call is prompt if it ends while the valve still holds its bytes back."""

import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest
import torch
from helpers import python_command, steps_in, stillframe_command
from serving import eventually
from settings import COMMAND
from valve import Valve

import stillframe
from stillframe import Checkpointer
from stillframe._binding import interruptible, native, progress, table
from stillframe._core import functions

MIB = 2**20
PATIENCE_SECONDS = 120


def state_at(step, mebibytes=24):
    return {"x": np.full(mebibytes * MIB // 8, float(step))}


def holds(location, step):
    return bool((stillframe.load(location, step)["x"] == step).all())


@pytest.fixture
def server(serve, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "1 day")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    started = serve()
    stillframe.save(state_at(1), started.url(), 1)
    yield started
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def valve(server):
    valves = []

    def make(passing, **options):
        valves.append(Valve(server, passing, **options))
        return valves[-1]

    yield make
    for made in valves:
        made.open()
    eventually(lambda: not interruptible._latest)
    for made in valves:
        made.close()


def is_waiting_in_a_call(thread):
    stack = traceback.extract_stack(sys._current_frames()[thread.ident])
    return any(frame.name in ("settle", "_ends_within") for frame in stack)


@contextlib.contextmanager
def ctrl_c(valve, opens=False):
    ended = threading.Event()

    def press():
        while not (valve.holding.is_set() and is_waiting_in_a_call(threading.main_thread())):
            if ended.wait(0.01):
                return
        os.kill(os.getpid(), signal.SIGINT)
        if not ended.wait(PATIENCE_SECONDS):
            valve.open()

    presser = threading.Thread(target=press)
    try:
        with pytest.raises(KeyboardInterrupt):
            presser.start()
            yield
    finally:
        ended.set()
    presser.join()
    assert valve.opened.is_set() == opens


@pytest.mark.parametrize(
    "call",
    [
        stillframe.load,
        stillframe.snapshots,
        lambda url: stillframe.save([2], url, 2),
        lambda url: Checkpointer(url, {}),
    ],
    ids=["load", "snapshots", "save", "Checkpointer"],
)
def test_a_server_that_does_not_answer_holds_no_call(server, valve, call):
    shut = valve(0)
    with ctrl_c(shut):
        call(shut.url)
    shut.open()
    eventually(lambda: not interruptible._latest)
    server.assert_nothing_is_held()
    assert steps_in(server.url()) == [1]


def test_a_load_stops_halfway(server, valve):
    slow = valve(12 * MIB, from_server=True)
    with ctrl_c(slow):
        stillframe.load(slow.url)
    slow.open()
    server.assert_nothing_is_held()


def test_a_restore_that_is_stopped_writes_no_more_and_is_never_saved(server, valve):
    slow, state = valve(12 * MIB, from_server=True), state_at(0)
    with Checkpointer(slow.url, state, fresh=True) as ckpt:
        with ctrl_c(slow):
            ckpt.restore(1)
        state["x"][:] = 7
        slow.open()
        with pytest.raises(stillframe.UsageError, match="partly filled"):
            ckpt.save(2)
        assert (state["x"] == 7).all()
        assert ckpt.restore(1) == 1 and (state["x"] == 1).all()
    assert steps_in(server.url()) == [1]


@pytest.mark.parametrize("call", ["restore", "save"])
def test_a_first_call_that_asks_the_store_is_left(server, valve, call):
    slow = valve(MIB)
    with ctrl_c(slow), Checkpointer(slow.url, state_at(0)) as ckpt:
        slow.passing = 0
        getattr(ckpt, call)(1)
    slow.open()
    server.assert_nothing_is_held()


def test_a_save_that_is_stopped_stores_nothing_and_the_next_one_works(server, valve, monkeypatch):
    monkeypatch.setattr(functions, "_STAGING_BYTES", 2 * MIB)
    slow, state = valve(MIB), state_at(2)
    with ctrl_c(slow):
        stillframe.save(state, slow.url, 2)
    state["x"][:] = 3
    slow.open()
    stillframe.save(state, slow.url, 3)
    assert steps_in(server.url()) == [1, 3] and holds(server.url(), 3)


def test_the_failure_of_that_save_does_not_replace_the_interrupt(server, valve, monkeypatch):
    monkeypatch.setattr(functions, "_STAGING_BYTES", 2 * MIB)
    slow, cancel = valve(MIB), interruptible._cancel

    def cancel_and_let_it_end(*arguments):
        cancel(*arguments)
        monkeypatch.setattr(interruptible, "GRACE_SECONDS", PATIENCE_SECONDS)
        slow.open()

    monkeypatch.setattr(interruptible, "_cancel", cancel_and_let_it_end)
    with ctrl_c(slow, opens=True):
        stillframe.save(state_at(2), slow.url, 2)
    assert steps_in(server.url()) == [1]


@pytest.mark.parametrize("call", ["save", "step"])
def test_a_checkpointers_copy_is_stopped_and_the_next_one_works(server, valve, call):
    slow, state = valve(MIB), state_at(0)
    with Checkpointer(slow.url, state, every=1, staging_bytes="2M") as ckpt:
        ckpt.restore()
        state["x"][:] = 2
        with ctrl_c(slow):
            getattr(ckpt, call)(2)
        state["x"][:] = 3
        slow.open()
        getattr(ckpt, call)(3)
    assert steps_in(server.url()) == [1, 3] and holds(server.url(), 3)


@pytest.mark.parametrize("call", ["wait", "close"])
def test_a_wait_that_is_stopped_loses_nothing(server, valve, call):
    slow = valve(MIB)
    ckpt = Checkpointer(slow.url, state_at(2), fresh=True)
    ckpt.save(2)
    with ctrl_c(slow):
        getattr(ckpt, call)()
    slow.open()
    ckpt.close()
    assert holds(server.url(), 2)


JOB = """
import signal, sys, numpy as np, stillframe
signal.signal(signal.SIGINT, signal.default_int_handler)
ckpt = stillframe.Checkpointer(sys.argv[1], {{"x": np.full(2**20, 2.0)}}, fresh=True)
{}:
    ckpt.save(2)
    print(flush=True)
    while True:
        ckpt.fence()
        signal.sigtimedwait([], 0.05)
"""


@pytest.mark.parametrize(("block", "presses"), [("with ckpt", 1), ("with ckpt", 2), ("if True", 2)])
def test_the_first_press_lets_a_snapshot_finish_and_the_second_ends_the_job(
    server, valve, block, presses
):
    slow = valve(MIB)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(JOB.format(block), slow.url), **pipes) as job:
        try:
            job.stdout.readline()
            job.send_signal(signal.SIGINT)
            assert any("Ctrl-C again" in line for line in job.stderr)
            slow.open() if presses == 1 else job.send_signal(signal.SIGINT)
            assert job.wait(PATIENCE_SECONDS) == -signal.SIGINT
        finally:
            job.kill()
    assert steps_in(server.url()) == ([1, 2] if presses == 1 else [1])


def test_a_long_read_logs_its_progress_and_a_short_one_does_not(server, valve, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "stillframe")
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", PATIENCE_SECONDS)
    stillframe.load(server.url())
    assert "step 1" not in caplog.text

    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setenv("STILLFRAME_STREAMS", "1")
    slow = valve(20 * MIB, from_server=True)

    def open_once_it_is_told():
        try:
            eventually(lambda: f"reading step 1 of {slow.url}: 16.8 MB of 25.2 MB, " in caplog.text)
        finally:
            slow.open()

    opener = threading.Thread(target=open_once_it_is_told)
    opener.start()
    stillframe.load(slow.url)
    opener.join()
    assert "16.8 MB of 25.2 MB" in caplog.text
    assert "25.2 MB in " in caplog.messages[-1] and caplog.messages[-1].endswith("B/s")


@pytest.mark.parametrize("name", ["cp", "verify", "prune", "repair", "export", "import"])
def test_a_command_ends_at_once_and_can_be_run_again(server, valve, tmp_path, name):
    weights, copy = tmp_path / "out" / "x.safetensors", tmp_path / "copy"
    weights.parent.mkdir()
    slow = valve(12 * MIB, from_server=name != "import")
    words = {
        "cp": [slow.url, copy],
        "prune": [slow.url, "--damaged"],
        "repair": [f"mirror:{slow.url}-pair,{copy}"],
        "export": [slow.url, weights],
        "import": [weights, f"{slow.url}-new", "--step", "5"],
    }.get(name, [slow.url])
    if name == "import":
        stillframe_command("export", server.url(), weights)
    if name == "repair":
        stillframe.save(state_at(1), [server.url("run-pair"), copy], 1, copies=2)
        for path in copy.glob("*.data*"):
            path.unlink()
    with subprocess.Popen([COMMAND, name, *words], stdout=subprocess.DEVNULL) as command:
        try:
            eventually(lambda: slow.holding.is_set() or command.poll() is not None)
            command.send_signal(signal.SIGINT)
            assert command.wait(PATIENCE_SECONDS) == -signal.SIGINT
        finally:
            command.kill()
    assert holds(server.url(), 1)
    if name in ("cp", "import"):
        assert steps_in(copy if name == "cp" else server.url("run-new")) == []
    assert name == "import" or not list(weights.parent.iterdir())
    slow.open()
    stillframe_command(name, *words)


def test_a_snapshot_that_began_despite_ctrl_c_is_fenced(location, monkeypatch):
    def take_and_interrupt(_subject, _handle, call, _on_cancel):
        assert call() == 0
        raise KeyboardInterrupt

    # As on a GPU, where tensors are read after the call.
    all_stable = property(lambda _: itertools.repeat(True), lambda *_: None)
    monkeypatch.setattr(table.Table, "stable", all_stable, raising=False)
    model = torch.nn.Linear(2, 2)
    optim, fences = torch.optim.SGD(model.parameters()), []
    monkeypatch.setattr(native.lib, "sf_fence_without_spare", lambda _: fences.append(1) or 0)
    monkeypatch.setattr(interruptible, "take", take_and_interrupt)
    with Checkpointer(location, {"model": model}, every=1) as ckpt:
        with pytest.raises(KeyboardInterrupt):
            ckpt.step(1)
        optim.step()
        assert fences == [1]
