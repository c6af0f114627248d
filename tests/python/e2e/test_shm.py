"""The memory tier, with jobs that use NumPy alone and so start at once."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import python_command, run, steps_in, stillframe_command
from serving import ALICE, eventually
from settings import COMMAND, SUPPORT

import stillframe

PRELUDE = """
import os, signal, sys, time
import numpy as np
import stillframe

tries = len(os.listdir("tries"))
open(f"tries/{tries}", "w").close()
state = {"big": np.zeros(1_500_000), "small": np.zeros(3)}

def resume(where="run", **options):
    ckpt = stillframe.Checkpointer(where, state, **{"every": 10} | options)
    done = ckpt.restore()
    assert all((array == done).all() for array in state.values())
    print(done, "memory" if ckpt.stats()["resumed_from_memory"] else "store", flush=True)
    return ckpt, done

def train(ckpt, first, last):
    for step in range(first, last + 1):
        for array in state.values():
            array[:] = step
        ckpt.step(step, {"at": step})
    ckpt.wait()

def await_staging(ckpt, size):
    # Staging grows in the background, and stops early if the job takes the memory first.
    deadline = time.monotonic() + 60
    while ckpt.stats()["staging_bytes"] < size:
        assert time.monotonic() < deadline, ckpt.stats()
        time.sleep(0.01)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def board():
    return open("/proc/%s/fd/%s" % tuple(os.environ["STILLFRAME_RUN"].split(":")[:2]), "r+b", 0)

def held():
    with board() as file:
        return os.fstat(file.fileno()).st_blocks * 512
"""


@pytest.fixture
def supervise(tmp_path):
    def supervise(code, *options, status=0, prefix=()):
        shutil.rmtree(tmp_path / "tries", ignore_errors=True)
        (tmp_path / "tries").mkdir()
        job = python_command(PRELUDE + textwrap.dedent(code))
        every = [] if "--no-memory" in options else ["--memory-every=1"]
        words = [*prefix, COMMAND, "run", *every, *options, "--", *job]
        result = run(words, status, cwd=tmp_path)
        return result.stdout.splitlines(), result.stderr

    return supervise


def test_each_restart_resumes_from_memory_and_only_durable_steps_and_the_last_are_stored(
    supervise, location
):
    lines, log = supervise("""
        ckpt, done = resume(keep=None)
        assert done == 0 or ckpt.extra == {"at": done}
        train(ckpt, done + 1, done + 7)
        assert ckpt.stats()["kept_step"] == done + 7 and held() < 50e6
        tries == 3 or die()
    """)
    assert lines == ["0 store", "7 memory", "14 memory", "21 memory"]
    assert "resumed from step 14 (memory); lost 0 steps" in log
    assert [(row.step, row.abandoned) for row in stillframe.snapshots(location)] == [
        (10, False),
        (20, False),
        (28, False),
    ]
    stillframe_command("verify", location)


def test_an_extra_that_is_too_large_for_a_commit_comes_back_from_memory(supervise):
    lines, _ = supervise("""
        ckpt, done = resume()
        if not done:
            for array in state.values():
                array[:] = 1
            ckpt.step(1, {"text": "x" * 2**22}), ckpt.wait(), die()
        print(len(ckpt.extra["text"]))
        ckpt.close()
    """)
    assert lines == ["0 store", "1 memory", str(2**22)]


def test_a_kill_at_any_moment_loses_at_most_two_steps(supervise):
    lines, log = supervise("""
        import random, threading
        ckpt, done = resume(every=3)
        train(ckpt, done + 1, done + 4)
        if tries < 12:
            threading.Timer(random.Random(tries).random() / 30, die).start()
            train(ckpt, done + 5, 10**6)
    """, "--json")  # fmt: skip
    events = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    lost = [event["lost_steps"] for event in events if event["event"] == "resumed"]
    assert len(lines) == 13 and len(lost) == 12 and max(lost) <= 2


def test_an_exception_leaves_the_images_too(supervise):
    lines, _ = supervise("""
        ckpt, done = resume()
        with ckpt:
            train(ckpt, done + 1, 4)
            assert tries == 2 or 1 / 0
    """)
    assert lines == ["0 store", "4 memory", "4 memory"]


@pytest.mark.parametrize("where", ["'run'", "['run/a', 'run/b'], copies=2", "server"])
def test_giving_up_writes_the_newest_image_to_the_store(supervise, location, serve, where):
    stored = location if where == "'run'" else [location / "a", location / "b"]
    if where == "server":
        stored = serve().url()
        where = repr(stored)
    code = f"ckpt, done = resume({where}); train(ckpt, done + 1, 13); die()"
    lines, log = supervise(code, "--max-restarts=1", status=137)
    assert lines == ["0 store", "13 memory"] and "wrote step 13 from memory to " in log
    assert steps_in(stored) == [10, 13] and stillframe.snapshots(stored)[1].extra == {"at": 13}
    assert supervise(f"resume({where})")[0] == ["13 store"]


def test_nothing_is_flushed_into_a_run_that_another_job_has_taken(supervise, location):
    code = "train(resume()[0], 1, 3); open('run/attempt-2.sf', 'w').close(); die()"
    _, log = supervise(code, "--max-restarts=0", status=137)
    assert steps_in(location) == [] and "another job has taken over" in log


def test_a_damaged_image_gives_way_to_the_one_before(supervise):
    lines, log = supervise("""
        if tries:
            slots, newest = 2**44 + 4 * 2**33, np.full(8, 6.0).tobytes()
            with board() as file:
                file.seek(slots)
                file.seek(slots + file.read(2**26).index(newest))
                file.write(b"!")
        ckpt, done = resume()
        train(ckpt, done + 1, 6)
        tries or die()
    """)
    assert lines == ["0 store", "5 memory"] and "passing over step 6 of the memory" in log


def test_images_of_a_run_that_was_deleted_or_rewound_are_not_used(supervise):
    lines, _ = supervise("""
        import shutil
        tries == 1 and shutil.rmtree("run")
        ckpt, done = resume(keep=None)
        if tries == 0:
            train(ckpt, 1, 5)
        if tries == 1:
            train(ckpt, 1, 25)
            train(ckpt, ckpt.restore(10) + 1, 11)
        tries == 2 or die()
    """)
    assert lines == ["0 store", "0 store", "11 memory"]


def test_a_state_that_outgrows_the_budget_goes_on_without_the_tier(supervise, location):
    lines, log = supervise("""
        ckpt, done = resume(staging_bytes=60 << 20)
        if tries == 0:
            train(ckpt, 1, 3)
            state["more"] = np.zeros(5_000_000)
            train(ckpt, 4, 12)
            assert ckpt.stats()["kept_step"] == 3 and held() < 4e6
            die()
    """)
    assert lines == ["0 store", "10 store"]
    assert log.count("no snapshots are kept in memory") == 1 and "Raise staging_bytes" in log


def test_closed_runs_give_their_memory_back(supervise):
    supervise("""
        for number in range(3):
            state["big"][:] = state["small"][:] = 0
            with resume(f"run{number}")[0] as ckpt:
                train(ckpt, 1, 3)
                assert held() > 30e6
                ckpt.save(3)
            assert held() < 4e6
    """, "--max-restarts=0")  # fmt: skip


def test_a_job_that_cannot_reach_its_supervisor_says_so_and_saves(supervise, location):
    _, log = supervise("""
        os.environ["STILLFRAME_RUN"] += "1"
        train(resume()[0], 1, 10)
    """)
    assert "cannot reach `stillframe run`" in log and steps_in(location) == [10]


def test_images_need_no_room_in_dev_shm_and_no_locked_memory(supervise):
    script = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && ulimit -l 64 && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    if os.system("unshare --mount --map-root-user true 2>/dev/null"):
        pytest.skip("needs a mount namespace")
    code = "ckpt, done = resume(); train(ckpt, done + 1, 4); tries or die()"
    assert supervise(code, prefix=prefix)[0] == ["0 store", "4 memory"]


def test_a_save_that_a_crash_cut_off_is_finished_before_the_restart(supervise, location):
    lines, _ = supervise("""
        ckpt, done = resume()
        if not tries:
            train(ckpt, 1, 3)
            state["big"][:] = state["small"][:] = 4
            ckpt.save(4, tag="best")
            while ckpt.stats()["kept_step"] < 4:
                pass
            die()
    """)
    assert lines == ["0 store", "4 memory"]
    assert [(row.step, row.tag) for row in stillframe.snapshots(location)] == [(4, "best")]


def test_a_job_whose_store_takes_nothing_is_given_up_on(supervise, serve):
    url = serve(keys=[f"{ALICE} quota=1M"], key=ALICE).url()
    lines, log = supervise(f"ckpt, done = resume({url!r}); train(ckpt, done + 1, 10**6)", status=1)
    assert len(lines) == 3 and "giving up: the store keeps refusing" in log


@pytest.mark.parametrize("saver", ["another job", "the job itself"])
def test_a_job_that_was_replaced_while_it_was_down_gives_up(supervise, location, saver):
    lines, log = supervise(f"""
        ckpt, done = resume()
        train(ckpt, done + 1, done + 3)
        if tries == 0:
            ckpt.close()
            if {saver == "another job"}:
                del os.environ["STILLFRAME_RUN"]
            stillframe.save({{name: np.full_like(state[name], 5) for name in state}}, "run", 5)
            die()
    """, status=int(saver == "another job"))  # fmt: skip
    assert lines == ["0 store", "5 store"]
    assert ("giving up: another job" in log) == (saver == "another job")
    assert steps_in(location)[-1] == (5 if saver == "another job" else 8)


def test_restarts_from_memory_leave_the_timer_and_the_work_at_risk_running(supervise, location):
    lines, _ = supervise("""
        ckpt, done = resume(every="2s")
        stats = ckpt.stats()
        if tries == 1:
            assert stats["at_risk_steps"] == 3 and stats["at_risk_seconds"] > 2
            train(ckpt, 6, 6)
            assert ckpt.stats()["durable_step"] == 6
        if tries == 0:
            train(ckpt, 1, 2), ckpt.save(2), train(ckpt, 3, 5)
            time.sleep(2)
            die()
    """, "--max-restarts=1")  # fmt: skip
    assert lines == ["0 store", "5 memory"] and steps_in(location) == [2, 6]


def test_flushes_heed_the_jobs_retention_and_follow_a_success_too(supervise, location):
    for ending, status in [("die()", 137), ("state['small'] += 1", 0)] * 2:
        code = f"ckpt, done = resume(every=99, keep=2); train(ckpt, done + 1, done + 3); {ending}"
        supervise(code, "--max-restarts=0", status=status)
    assert steps_in(location) == [9, 12] and stillframe.load(location)["small"][0] == 12


def test_a_rollback_to_the_store_holds_against_newer_images(supervise):
    lines, _ = supervise("""
        ckpt, done = resume()
        if tries == 0:
            train(ckpt, 1, 15)
            train(ckpt, ckpt.restore(10) + 1, 11)
            die()
    """)
    assert lines[1].split()[0] == "11"


def test_a_superseded_job_is_not_restarted(supervise, location):
    lines, log = supervise("""
        import glob, subprocess
        ckpt, done = resume()
        train(ckpt, done + 1, done + 3)
        os.remove(*glob.glob("run/holder-*"))
        subprocess.run([sys.executable, "-c", "import stillframe; stillframe.save({}, 'run', 1)"])
        train(ckpt, done + 4, done + 10)
    """, status=1)  # fmt: skip
    assert len(lines) == 1 and "giving up: another job" in log and steps_in(location) == [1]


@pytest.mark.parametrize("option", ["--memory-every=1", "--no-memory"])
def test_a_job_starts_over_only_once(supervise, option):
    supervise("train(resume()[0], 1, 20)")
    code = "ckpt, done = resume(fresh=True); train(ckpt, done + 1, done + 10); tries == 2 or die()"
    assert [line.split()[0] for line in supervise(code, option)[0]] == ["0", "10", "20"]


def test_a_later_run_in_the_same_place_never_gets_an_earlier_ones_image(supervise):
    lines, _ = supervise("""
        if not tries:
            import shutil
            with resume()[0] as ckpt:
                train(ckpt, 1, 33)
            shutil.rmtree("run")
            state["big"][:] = state["small"][:] = 0
        ckpt, done = resume()
        tries or train(ckpt, 1, 5) or die()
    """)
    assert lines == ["0 store", "0 store", "5 memory"]


def test_a_sweep_holds_the_images_of_one_run_and_each_counts_as_progress(supervise):
    lines, _ = supervise("""
        for number in range(0 if tries else 4):
            state["big"][:] = state["small"][:] = 0
            with resume(f"trial{number}")[0] as ckpt:
                train(ckpt, 1, 15)
                assert held() < 50e6
        state["big"][:] = state["small"][:] = 0
        ckpt, done = resume()
        train(ckpt, done + 1, done + 2)
        tries == 4 or die()
    """)
    assert lines[-1] == "8 memory"


def test_the_last_healthy_image_outlasts_divergence(supervise, location):
    _, log = supervise("""
        import torch
        state = {"w": torch.nn.Parameter(torch.zeros(9))}
        with stillframe.Checkpointer("run", state, every=10) as ckpt:
            for step in range(1, 21):
                state["w"].data += 1 if step < 19 else torch.inf
                ckpt.step(step)
        sys.exit(1)
    """, "--max-restarts=0", status=1)  # fmt: skip
    assert "wrote step 18" in log and stillframe.load(location)["w"][0] == 18


@pytest.fixture
def cgroup():
    """The words that run a command within 300 MB."""
    root, name = Path("/sys/fs/cgroup"), f"stillframe-test-{os.getpid()}"
    old = (root / "memory").is_dir()
    group = root / "memory" / name if old else root / name
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(300 * 10**6))
    except OSError:
        with suppress(OSError):
            group.rmdir()
        pytest.skip("needs a memory cgroup that it may make")
    yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    eventually(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


@pytest.mark.parametrize(("megabytes", "resumed"), [(24, "13 memory"), (170, "10 store")])
def test_a_cgroups_limit_costs_images_and_never_the_job(supervise, cgroup, megabytes, resumed):
    code = f"""
        state["big"] = np.zeros({megabytes} * 10**6 // 8)
        ckpt, done = resume()
        tries or train(ckpt, 1, 13) or die()
    """
    lines, log = supervise(code, "--max-restarts=1", prefix=cgroup)
    assert lines == ["0 store", resumed]
    assert ("no snapshots are kept in memory" in log) == (megabytes > 100)


@pytest.mark.parametrize("store", ["takes them", "refuses them"])
def test_after_an_oom_kill_the_images_go_and_their_work_stays(supervise, cgroup, location, store):
    code = f"""
        state["big"] = np.zeros(30 * 10**6 // 8)
        if tries == 1 and {store == "refuses them"}:
            os.rename("away", "run")
        ckpt, done = resume(every=1000)
        train(ckpt, done + 1, 7)
        tries or await_staging(ckpt, 3 * 30e6)
        if tries == 0 and {store == "refuses them"}:
            os.rename("run", "away")
        if tries == 1:
            train(ckpt, 8, 8)
            assert held() < 4e6
        np.ones(190 * 10**6 // 8)
    """
    lines, log = supervise(code, "--max-restarts=1", prefix=cgroup)
    assert lines == ["0 store", "7 store" if store == "takes them" else "7 memory"]
    assert "ran out of host memory, so from now on no snapshots are kept" in log
    assert steps_in(location) == ([7, 8] if store == "takes them" else [8])


def test_a_job_that_has_no_room_for_staging_either_finishes_slowly(supervise, cgroup, location):
    code = """
        state["big"] = np.zeros(80 * 10**6 // 8)
        ckpt, done = resume(every=1)
        train(ckpt, done + 1, done + 1)
        if tries:
            assert ckpt.stats()["staging_bytes"] < 20e6
        else:
            await_staging(ckpt, 80e6)
        np.ones(135 * 10**6 // 8)
    """
    _, log = supervise(code, "--no-memory", "--json", "--max-restarts=1", prefix=cgroup)
    events = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert [event["gives_up"] for event in events if "gives_up" in event] == ["staging"]
    assert steps_in(location) == [1, 2]


def test_a_job_that_fits_in_no_way_is_given_up_on(supervise, cgroup):
    code = "ckpt, done = resume(); train(ckpt, done + 1, 3); np.ones(400 * 10**6 // 8)"
    _, log = supervise(code, "--max-restarts=2", prefix=cgroup, status=137)
    assert log.count("ran out of host memory") == 2


GROWING = """
    state["big"] = np.zeros(30 * 10**6 // 8)
    ckpt, done = resume(every=1000)
    train(ckpt, 1, 4)
    ckpt.save(4).wait()
    await_staging(ckpt, 30e6)
    ballast = []
    for step in range(5, 5 + {pieces}):
        ballast.append(np.ones(10**7 // 8))
        stillframe_holds = ckpt.stats()["staging_bytes"] > 25e6
        time.sleep(0.26 if stillframe_holds and len(ballast) > {pieces} - 12 else 0)
        train(ckpt, step, step)
    assert ckpt.stats()["staging_bytes"] < 25e6 and held() < 4e6
"""


def test_images_make_way_for_a_job_that_grows_and_the_store_gets_their_work(
    supervise, cgroup, location
):
    lines, log = supervise(GROWING.format(pieces=21), "--max-restarts=0", prefix=cgroup)
    assert lines == ["0 store"] and log.count("then none is kept in memory") == 1
    assert [row.reason for row in stillframe.snapshots(location)] == ["save", "memory", "end"]


def test_staging_makes_way_for_a_job_that_grows(supervise, cgroup):
    _, log = supervise(GROWING.format(pieces=23), "--no-memory", "--max-restarts=0", prefix=cgroup)
    assert "staging memory is given back" in log


RANKS = """
import sys, torch, stillframe
from ranks import on_ranks

def main(rank):
    state = {"own": torch.full([2**22], float(rank))}
    with stillframe.Checkpointer(sys.argv[1], state) as ckpt:
        ckpt.save(1).wait()
        return ckpt.stats()["staging_bytes"]

print(sum(on_ranks(3, main)))
"""


@pytest.mark.parametrize("supervisor", [[], [COMMAND, "run", "--"]], ids=["alone", "under run"])
def test_ranks_of_any_launcher_share_the_machines_memory(tmp_path, location, supervisor):
    if os.system("unshare --mount --map-root-user true 2>/dev/null"):
        pytest.skip("needs a mount namespace")
    free_bytes = 36 * 2**20 if not supervisor else 120 * 2**20
    (tmp_path / "meminfo").write_text(f"MemAvailable: {free_bytes // 1024} kB\n")
    script = f'mount --bind {tmp_path}/meminfo /proc/meminfo && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    words = [*prefix, *supervisor, *python_command(RANKS, location)]
    result = run(words, cwd=SUPPORT)
    assert int(result.stdout) <= free_bytes
    assert result.stderr.count("two images take" if supervisor else "for each rank") == 3


def test_a_notice_is_one_write_so_that_no_event_lands_inside_its_line(tmp_path):
    reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
    code = (
        "import numpy, stillframe; stillframe.Checkpointer('run', {'x': numpy.ones(1)}).restore()"
    )
    with reader, writer:
        subprocess.run([sys.executable, "-uc", code], stderr=writer, cwd=tmp_path, check=True)
        first = reader.recv(4096, socket.MSG_DONTWAIT)
    assert first.startswith(b"stillframe: starting") and first.endswith(b"\n")
