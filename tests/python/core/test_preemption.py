"""Schedulers' signals, and jobs that have been replaced."""

import os
import signal
import subprocess

import numpy as np
import pytest
from helpers import end_lease, python_command, run_python, steps_in
from settings import SUPPORT

import stillframe

START = """
import os, signal, sys
import numpy as np, stillframe
state = {"x": np.zeros(1000)}
def train(ckpt, number=None, last=9):
    for step in range(ckpt.restore() + 1, last + 1):
        state["x"][:] = step
        if step == 4 and number:
            os.kill(os.getpid(), number)
        ckpt.step(step)
def open_run(**options):
    return stillframe.Checkpointer(sys.argv[1], state, every=1000, **options)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize(
    "form", ["with open_run() as ckpt: train(ckpt, {})", "train(open_run(), {})"]
)
def test_the_current_step_is_saved_before_the_job_ends(location, number, form):
    run_python(START + form.format(number.value), location, status=128 + number)
    assert steps_in(location) == [4] and stillframe.load(location)["x"][0] == 4


@pytest.mark.parametrize(("ending", "status"), [("None", 143), ("sys.exit(7)", 7), ("1 / 0", 1)])
def test_an_existing_handler_runs_at_once_and_its_exit_waits_for_the_save(location, ending, status):
    code = f"""
signal.signal(signal.SIGTERM, lambda *_: print(stillframe.snapshots(sys.argv[1])) or {ending})
train(open_run(), signal.SIGTERM)
"""
    assert run_python(START + code, location, status=status).stdout == "[]\n"
    assert steps_in(location) == [4]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("train(open_run(preemption=False), signal.SIGTERM)", -15),
        ("open_run().restore(); os.kill(os.getpid(), 15)", -15),
        ("c = open_run(); train(c); c.close(); os.kill(os.getpid(), 15)", -15),
        ("c = open_run(); train(c); os.kill(os.getpid(), 15); c.close(); print('on')", 143),
        ("train(open_run()); os.kill(os.getpid(), 15)", 143),
        ("train(open_run()); os.fork() or os.kill(os.getpid(), 15); sys.exit(os.wait()[1])", 15),
    ],
)
def test_a_signal_that_no_step_answers_keeps_its_effect(location, code, status):
    assert run_python(START + code, location, status=status).stdout == ""
    assert steps_in(location) == ([9] if "train(c)" in code or "open_run());" in code else [])


def test_every_checkpointer_saves_before_the_exit(location):
    code = """
both = [stillframe.Checkpointer(f"{sys.argv[1]}/{name}", state, every=99) for name in "ab"]
for step in range(1, 9):
    step == 3 and os.kill(os.getpid(), signal.SIGTERM)
    for ckpt in both:
        ckpt.step(step)
"""
    run_python(START + code, location, status=143)
    assert steps_in(location / "a") == steps_in(location / "b") == [3]


OLD_JOB = """
from ranks import on_ranks
def main(rank):
    try:
        with stillframe.Checkpointer(sys.argv[1], state, every=1, keep=1) as ckpt:
            for step in range(1, 10**6):
                state["x"][:] = step
                ckpt.step(step)
                if step == 5 and rank == 0:
                    os.killpg(0, signal.SIGSTOP)
    except stillframe.Error as error:
        return repr(error)
for told in on_ranks(int(sys.argv[2]), main):
    print(told)
"""


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_paused_job_that_wakes_beside_its_successor_stops_and_harms_nothing(location, ranks):
    command = python_command(START + OLD_JOB, location, ranks)
    options = {"cwd": SUPPORT, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as old:
        try:
            assert os.WIFSTOPPED(os.waitpid(old.pid, os.WUNTRACED)[1])
            # One case waits out the lease for real.
            if ranks > 1:
                end_lease(location)
            state = {"x": np.zeros(1000)}
            with stillframe.Checkpointer(location, state, every=1, keep=1) as ckpt:
                done = ckpt.restore()
                state["x"][:] = -1
                ckpt.save(done + 1).wait()
                os.killpg(old.pid, signal.SIGCONT)
                told = old.communicate(timeout=120)[0].splitlines()
                assert stillframe.load(location)["x"][0] == -1 and done in (4, 5)
                ckpt.save(done + 2)
        finally:
            old.kill()
    assert len(told) == ranks and all("another job has taken over" in line for line in told), told
    assert [row.step for row in stillframe.snapshots(location) if not row.abandoned] == [done + 2]


def test_a_job_that_slept_before_its_first_write_does_not_take_the_run_back(location):
    with stillframe.Checkpointer(location, {"x": np.zeros(1000)}) as old:
        old.restore()
        run_python(START + "c = open_run(); train(c); c.save(9)", location)
        with pytest.raises(stillframe.SupersededError, match="since this one started"):
            old.save(1).wait()
    assert steps_in(location) == [9]


def test_a_signal_to_the_whole_group_spares_the_loaders_workers(location):
    code = """
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
state["data"] = loader = StatefulDataLoader(range(99), num_workers=1)
with open_run() as ckpt:
    for step, _ in enumerate(loader, 1):
        if step == 4:
            # system() blocks signals as it starts a shell, and Python may then see one late.
            os.kill(os.getpid(), signal.SIGTERM)
            os.system(f"kill -TERM {loader._iterator._workers[0].pid}; sleep 0.3")
        ckpt.step(step)
"""
    run_python(START + code, location, status=143)
    assert steps_in(location) == [4]
