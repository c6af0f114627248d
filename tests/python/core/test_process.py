"""Exits, signals, forks and memory, each in a process of its own."""

import signal
import subprocess

import pytest
from helpers import python_command, run_python, steps_in

import stillframe

START = """
import os, resource, signal, sys
import numpy as np, stillframe
state = {"x": np.ones(2**22)}
ckpt = stillframe.Checkpointer(sys.argv[1], state, every=1)
def break_writes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
"""


def test_exit_flushes_without_close(location):
    run_python(START + "ckpt.step(1)", location)
    assert steps_in(location) == [1]


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "ckpt.close()"])
def test_a_last_write_that_fails_makes_the_exit_status_non_zero(location, ending):
    code = f"ckpt.save(1).wait(); break_writes(); print('said'); ckpt.step(2); {ending}"
    result = run_python(START + code, location, status=1)
    assert "cannot save step 2" in result.stderr and "Step 1 is intact" in result.stderr
    assert result.stdout == "said\n"
    assert steps_in(location) == [1]


@pytest.mark.parametrize(("action", "status"), [("pass", 0), ("break_writes()", 1)])
def test_a_multiprocessing_worker_flushes_too(location, action, status):
    code = f"""
import multiprocessing
def work():
    {action}
    stillframe.Checkpointer(sys.argv[1], state).save(1)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
print(worker.exitcode)
"""
    assert run_python(START + code, location).stdout == f"{status}\n"
    assert steps_in(location) == ([] if status else [1])


def test_parent_and_child_both_carry_on_after_a_fork(location):
    code = """
ckpt.step(1)
if os.fork() == 0:
    try:
        ckpt.step(2)
    except stillframe.UsageError as error:
        print(error)
    stillframe.save(state, sys.argv[1] + "-child")
    sys.exit(0)
assert os.wait()[1] == 0
ckpt.step(2)
"""
    assert "process that forked" in run_python(START + code, location).stdout
    assert (steps_in(location), steps_in(f"{location}-child")) == ([1, 2], [0])


def test_ctrl_c_leaves_a_run_that_resumes(location):
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
with ckpt:
    for step in range(1, 10**6):
        state["x"][:] = step
        ckpt.step(step)
        print(step, flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(START + code, location), **pipes) as process:
        assert [process.stdout.readline() for _ in range(3)][-1] == "3\n"
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT and "KeyboardInterrupt" in errors
    newest = steps_in(location)[-1]
    assert newest >= 3 and set(stillframe.load(location)["x"][::1000]) == {newest}


USAGE = """
import os, sys
import numpy as np, stillframe
def usage():
    status = dict(line.split(":") for line in open("/proc/self/status"))
    memory = sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) * 1024
    return np.array([memory, len(os.listdir("/proc/self/fd"))])
"""


def test_memory_and_descriptors_are_flat_over_1000_saves(location):
    code = """
state = {f"t{n}": np.ones(1000) for n in range(50)}
with stillframe.Checkpointer(sys.argv[1], state, every=1, keep=3) as ckpt:
    for step in range(1, 1101):
        state["t0"] += 1
        ckpt.step(step, {"loss": step / 3})
        if step in (100, 1100):
            ckpt.wait()
            print(*usage())
"""
    before, files_before, after, files = map(int, run_python(USAGE + code, location).stdout.split())
    assert after - before < 2**20 and files == files_before
    # Three snapshots, two markers, and two copies of what never changed.
    assert len(list(location.iterdir())) == 3 * 3 + 2 + 2


def test_staging_costs_what_it_says_and_is_given_back(location):
    code = """
import time
state = {f"t{n}": np.ones(700_001) for n in range(48)}
before = usage()
with stillframe.Checkpointer(sys.argv[1], state, every=1, keep=1) as ckpt:
    for step in (1, 2, 3):
        ckpt.save(step).wait()
    # The last slots may still be in the making, and count only when they are done.
    for _ in range(200):
        held, stats = (usage() - before)[0], ckpt.stats()
        if abs(held - stats["staging_bytes"]) < 2**24:
            break
        time.sleep(0.05)
    print(held, stats["staging_bytes"], stats["state_bytes"])
print(*(usage() - before))
"""
    held, said, state, left, files = map(int, run_python(USAGE + code, location).stdout.split())
    assert abs(held - said) < 2**24 and held < 1.05 * state + 2**26
    assert left < 2**24 and files == 0
