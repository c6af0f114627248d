"""Ctrl-C saves as a scheduler's signal does, and a loader's workers live through both."""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import pytest
from helpers import python_command, run, run_python, steps_in, stillframe_command

import stillframe
from ranks import on_ranks
from stillframe import Checkpointer


@pytest.fixture
def ckpt(location):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Checkpointer(location, {"x": np.zeros(9)}, every=1000, keep=None) as made:
        made.step(1)
        yield made
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def test_the_first_saves_at_the_next_step_and_training_can_go_on(ckpt, location, caplog):
    for step in (2, 4):
        press()
        with pytest.raises(KeyboardInterrupt):
            ckpt.step(step)
        assert (
            steps_in(location)[-1] == step and f"step {step} of {location} is saved" in caplog.text
        )
        assert not ckpt.step(step + 1)
    ckpt.close()
    assert steps_in(location) == [2, 4, 5]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_raises_at_once_and_leaves_no_request_behind(ckpt, location):
    press()
    with pytest.raises(KeyboardInterrupt):
        press()
    assert not ckpt.step(2) and steps_in(location) == []


def test_it_raises_if_no_step_comes_and_at_once_if_none_has_for_long(ckpt, caplog):
    press()
    with pytest.raises(KeyboardInterrupt):
        time.sleep(120)
    assert "Ctrl-C: saving at the next step" in caplog.text
    with pytest.raises(KeyboardInterrupt):
        press()


def test_a_close_answers_it_too(ckpt, location):
    press()
    with pytest.raises(KeyboardInterrupt):
        ckpt.close()
    assert steps_in(location) == [1]


def test_a_handler_that_only_sets_a_flag_is_left_to_end_the_loop(ckpt):
    presses = []
    signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    ckpt.step(2)
    press()
    assert presses == [1] and not ckpt.step(3)


def test_ctrl_c_on_one_rank_has_all_save_the_same_step(location):
    def main(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        state = {"x": np.zeros(9)}
        with pytest.raises(KeyboardInterrupt), Checkpointer(location, state, every=1000) as ckpt:
            for step in range(1, 99):
                if (step, rank) == (4, 1):
                    press()
                ckpt.step(step)
        return step

    assert on_ranks(3, main) == [5] * 3 and steps_in(location) == [5]


def test_one_that_reaches_both_run_and_its_job_counts_once(location):
    code = """
        import os, signal, sys, time, numpy as np, stillframe
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with stillframe.Checkpointer(sys.argv[1], {"x": np.zeros(9)}, every=1000) as ckpt:
            ckpt.step(1)
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
            ckpt.step(2)
    """
    stillframe_command("run", "--no-memory", "--", *python_command(code, location), status=130)
    assert steps_in(location) == [2]


def test_sigterm_in_a_long_evaluation_stores_the_step_before_it(location):
    code = """
        import os, signal, sys, time, numpy as np, stillframe
        with stillframe.Checkpointer(sys.argv[1], {"x": np.zeros(9)}, every=1000) as ckpt:
            ckpt.step(1), ckpt.step(2)
            signal.raise_signal(signal.SIGTERM)
            deadline = time.monotonic() + 60
            while not ckpt.stats()["committed"] and time.monotonic() < deadline:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    run_python(code, location, status=-signal.SIGKILL)
    assert steps_in(location) == [2]


def test_a_child_that_is_terminated_as_it_starts_ends(ckpt):
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        child.start(), child.terminate(), child.join()
        assert child.exitcode == -signal.SIGTERM


LOADING = """
import multiprocessing, os, signal, subprocess, sys, time
import stillframe

def idle():
    time.sleep(120)

if __name__ == "__main__":
    import torch
    location, method, number = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # No worker: it has started the fork server, and must still be one that can be terminated.
    other = multiprocessing.get_context(method).Process(target=idle)
    other.start(), other.terminate(), other.join(60)
    assert other.exitcode == -signal.SIGTERM
    loader = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=method)
    batches = iter(loader)
    with stillframe.Checkpointer(location, {"x": torch.zeros(1)}, every=1000) as ckpt:
        for step in range(1, 9):
            if step == 3:
                kill = f"trap '' {number}; kill -{number} 0; sleep 0.2"
                subprocess.run(["sh", "-c", kill], check=True)
            for _ in range(5):
                next(batches)
            ckpt.step(step)
"""


@pytest.mark.parametrize(
    ("method", "number"),
    [("fork", signal.SIGINT), ("spawn", signal.SIGTERM), ("forkserver", signal.SIGUSR1)],
)
def test_workers_that_were_started_in_any_way_outlive_a_signal_to_all(location, method, number):
    script = location.with_name("train.py")
    script.write_text(LOADING)
    status = -number if number == signal.SIGINT else 128 + number
    run([sys.executable, script, location, method, str(number.value)], status, preexec_fn=os.setsid)
    assert [(row.step, row.reason) for row in stillframe.snapshots(location)] == [(3, "preemption")]
