"""A script that a standby runs sees what it would in a cold start, or else it is started cold."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import python_command, write_program
from machines import Machine, family_of, standbys_of
from serving import eventually
from settings import COMMAND

# An installed package that tells when it loads, and does what such packages do as they load.
HEAVY = """
import atexit, os, sys, warnings
atexit.register(print, "heavy ends")
with open(os.environ["LOADS"], "a") as loads:
    print(os.getpid(), open("/proc/self/comm").read().strip(), file=loads)
MODE, IS_TERMINAL = os.environ.get("MODE"), sys.stdout.isatty()
os.environ.setdefault("HEAVY_CACHE", "its own")
warnings.filterwarnings("ignore", "heavy")
print("heavy loads")
"""
FIRST_TRY_WAITS = """
import json, os, signal, sys, time
import stillframe
with stillframe.Checkpointer("run", {"step": [0]}, every=1) as ckpt:
    ckpt.step(ckpt.restore() + 1)
    ckpt.wait()
    with open("seen", "a") as file:
        print(json.dumps([os.getpid(), seen]), file=file)
    while not os.path.exists("end"):
        time.sleep(0.01)
"""


class Job:
    def __init__(self, directory):
        self.directory, self.machine = directory, None
        self.write("site-packages/heavy/__init__.py", HEAVY)
        self.variables = {
            "PYTHONPATH": str(directory / "site-packages"),
            "LOADS": str(directory / "loads"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(textwrap.dedent(text))

    def start(self, script, command=(sys.executable, "train.py"), options=(), then="", **others):
        self.write("train.py", textwrap.dedent(script) + FIRST_TRY_WAITS + textwrap.dedent(then))
        self.machine = Machine(
            self.directory / "log", [*options, "--", *command], **self.variables, **others
        )
        return self

    def tries(self):
        path = self.directory / "seen"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def await_try(self, count, standbys=1):
        def is_there():
            assert self.machine.process.poll() is None, self.machine.text()
            return len(self.tries()) >= count and len(self.standbys()) >= standbys

        eventually(is_there)
        return self

    def standbys(self):
        return standbys_of(self.machine.process.pid)

    def kill(self):
        os.kill(self.tries()[-1][0], signal.SIGKILL)

    def restart(self, between=lambda: None, standbys=1):
        """Returns what the first try saw, and what the second did."""
        self.await_try(1, standbys)
        between()
        self.kill()
        self.await_try(2, 0).end()
        return [seen for _, seen in self.tries()]

    def end(self, status=0):
        (self.directory / "end").touch()
        self.machine.ends_with(status)

    def loaded_early(self):
        """Whether the latest try's process loaded `heavy` as a standby, and only then."""
        loads = [row.split() for row in (self.directory / "loads").read_text().splitlines()]
        return {name for pid, name in loads if int(pid) == self.tries()[-1][0]} == {"sf-importing"}

    def reasons(self):
        return " ".join(
            event["message"] for event in self.machine.events("cold_start", "restarting")
        )


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path / "job")
    yield job
    if job.machine:
        job.machine.kill()


LOOKS_AROUND = """
    import os, sys
    seen = {"early": "heavy" in sys.modules, "variables": dict(os.environ), "path": list(sys.path)}
    del seen["variables"]["STILLFRAME_RUN"]
    import atexit, inspect, signal, warnings
    atexit.register(sys.stdout.write, "script ends\\n")
    warnings.filterwarnings("error", "the script's")
    print("before")
    os.environ["MODE"] = "set first"
    import heavy
    os.environ["MODE"] = "set later"
    print("after")
    status = dict(row.split(":", 1) for row in open("/proc/self/status"))
    seen |= {
        "mode": heavy.MODE,
        "cache": os.environ["HEAVY_CACHE"],
        "filters": repr(warnings.filters),
        "main": [__name__, globals().get("__file__"), sys.argv, sys.orig_argv, repr(sys.flags)],
        "stack": [frame.filename for frame in inspect.stack()],
        "directory": os.getcwd(),
        "title": [open("/proc/self/cmdline").read(), status["Name"]],
        "signals": [status[key] for key in ("SigBlk", "SigIgn", "SigCgt", "ShdPnd")],
        "priority": [os.sched_getscheduler(0), os.nice(0), open("/proc/self/oom_score_adj").read()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "parent": [open(f"/proc/{os.getppid()}/comm").read(), os.getpgrp() == os.getppid()],
    }
    try:
        import absent
    except ImportError as error:
        seen["traceback"] = len(inspect.getinnerframes(error.__traceback__))
"""


@pytest.mark.parametrize("way", ["script", "-m", "-c", "#!"])
def test_a_restarted_script_sees_what_it_would_with_no_standby(job, way):
    text = textwrap.dedent(LOOKS_AROUND) + FIRST_TRY_WAITS
    write_program(job.directory / "train", f"#!{sys.executable}\n{text}")
    words = {"script": ["train.py"], "-m": ["-m", "train"], "-c": ["-c", text]}
    command = ["./train"] if way == "#!" else [sys.executable, "-u", "-O", *words[way]]
    command.append("a  $b")
    first, second = job.start(LOOKS_AROUND, command).restart()
    assert job.loaded_early() and job.reasons() == "restart 1, from the standby"
    output = [
        row for row in job.machine.text().splitlines() if row in ("before", "heavy loads", "after")
    ]
    assert output[-3:] == ["before", "heavy loads", "after"] and len(output) <= 6
    assert "heavy ends\nscript ends\n" in job.machine.text()

    job.start(LOOKS_AROUND, command, ["--no-standby"]).end()
    assert first == second == job.tries()[2][1]
    assert (second["early"], second["mode"]) == (False, "set first")


def test_none_of_the_users_code_runs_early(job):
    job.write("helper.py", "open('effects', 'a').write('helper ')\nimport heavy")
    job.write("plugin.py", "open('effects', 'a').write('plugin ')")
    job.write("site-packages/host.py", "import plugin")
    job.start("open('effects', 'a').write('script ')\nimport helper, host\nseen = None").await_try(
        1
    )
    assert (job.directory / "effects").read_text() == "script helper plugin "
    job.restart()
    assert (job.directory / "effects").read_text() == "script helper plugin " * 2
    assert job.loaded_early() and "from host on are made cold, since it imports" in job.reasons()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.py", "import heavy\nseen = 'new'" + FIRST_TRY_WAITS),
        ("helper.py", "VALUE = 'new'"),
        ("site-packages/heavy/__init__.py", HEAVY + "VALUE = 'new'"),
        ("heavy.py", HEAVY + "VALUE = 'new'"),
        ("site-packages/extra.py", "VALUE = 'new'"),
    ],
    ids=["script", "module", "package", "shadow", "installed"],
)
def test_what_has_been_edited_or_installed_starts_cold_and_the_log_says_why(job, name, text):
    job.write("helper.py", "")
    job.write("site-packages/asks.py", "try:\n from extra import VALUE\nexcept ImportError:\n pass")
    job.start("""
        import asks, heavy, helper
        seen = next((m.VALUE for m in (asks, heavy, helper) if hasattr(m, "VALUE")), "old")
    """)
    assert job.restart(lambda: job.write(name, text)) == ["old", "new"]
    assert f"starting cold, since {job.directory / name} has" in job.reasons()


@pytest.mark.parametrize("package", ["heavy", "outer.inner"])
def test_a_variable_that_differs_from_try_to_try_is_never_stale(job, package):
    job.write("site-packages/outer/__init__.py", "")
    job.write("site-packages/outer/inner.py", HEAVY)
    job.start(f"""
        import os, outer
        os.environ["MODE"] = str(os.getpid()) + str(os.urandom(4))
        import {package}
        seen = {package}.MODE == os.environ["MODE"]
    """)
    for count in (1, 2):
        job.await_try(count).kill()
    job.await_try(3, 0).end()
    assert [seen for _, seen in job.tries()] == [True] * 3
    assert job.reasons().count("starting again, cold, since the script had set MODE") == 1
    assert f"from {package} on are made cold, since MODE differs" in job.reasons()


@pytest.mark.parametrize(
    ("script", "package", "reason"),
    [
        ("import base; base.Layer = 'mine'", "from base import Layer as VALUE", "sets base.Layer"),
        (
            "import sys; sys.modules['base'] = None",
            "try: import base as VALUE\nexcept ImportError: VALUE = 'mine'",
            "sets sys.modules['base']",
        ),
        (
            "import logging; logging.basicConfig(datefmt='mine')",
            "import logging; logging.root.addHandler(logging.NullHandler())\n"
            "VALUE = logging.root.handlers[0].formatter.datefmt",
            "the logger root",
        ),
        (
            "import logging; logging.basicConfig(datefmt='mine')\n"
            "assert logging.root.handlers[0].formatter.datefmt",
            "import logging; logging.basicConfig(); VALUE = 'mine'",
            "the logger root",
        ),
        (
            "import logging; logging.getLogger('a').setLevel(5)",
            "import logging; logging.getLogger('a').setLevel(9); VALUE = 'mine'",
            "the logger a",
        ),
        (
            "import torch; torch.set_default_dtype(torch.float64)",
            "import torch; VALUE = 'mine' if torch.tensor(0.1).item() == 0.1 else 0",
            "default dtype",
        ),
        (
            "import contextlib, io; contextlib.redirect_stderr(io.StringIO()).__enter__()",
            "import sys; VALUE = 'mine' if sys.stderr is not sys.__stderr__ else 0",
            "sys.stderr",
        ),
        ("import base, patcher", "from base import Layer as VALUE", "sets base.Layer"),
        (
            "import random; random.seed(1)",
            "import random; VALUE = 'mine' if random.random() == random.Random(1).random() else 0",
            "`random`",
        ),
        (
            "open('flag', 'w').close()",
            "import os; os.unlink('flag'); VALUE = 'mine'",
            "raises FileNotFoundError",
        ),
    ],
    ids=[
        "patch",
        "stub",
        "handler",
        "config",
        "level",
        "dtype",
        "stream",
        "patcher",
        "seed",
        "failure",
    ],
)
def test_an_import_that_depends_on_what_the_script_did_is_not_made_early(
    job, script, package, reason
):
    job.write("site-packages/base.py", "Layer = 'theirs'")
    job.write("patcher.py", "import base; base.Layer = 'mine'")
    job.write("site-packages/dependent.py", package)
    job.start(f"import heavy\n{script}\nimport dependent\nseen = dependent.VALUE")
    assert job.restart() == ["mine", "mine"]
    assert job.loaded_early() and reason in job.reasons()


def test_a_parked_standby_outlives_signals_and_the_job_then_heeds_them(job):
    job.start("import heavy; seen = None", then="time.sleep(100)").await_try(1)
    (standby,) = job.standbys()
    assert "train.py" not in Path(f"/proc/{standby}/cmdline").read_text()
    assert os.sched_getscheduler(standby) == os.SCHED_BATCH
    for name in ("USR1", "TERM", "INT", "HUP", "QUIT", "USR2"):
        os.kill(standby, signal.Signals[f"SIG{name}"])
    job.kill()
    job.await_try(2)
    assert job.tries()[1][0] == standby
    family = family_of(job.machine.process.pid)
    job.machine.process.send_signal(signal.SIGHUP)
    job.machine.ends_with(128 + signal.SIGHUP)
    assert not any(Path(f"/proc/{pid}").exists() for pid in family)


def test_a_standby_that_was_killed_costs_only_a_cold_start(job):
    def kill_standby():
        os.kill(standby := job.standbys()[0], signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{standby}").exists())

    assert job.start("import heavy; seen = 1").restart(kill_standby) == [1, 1]
    assert not job.loaded_early() and "cold, since the standby has ended" in job.reasons()


@pytest.mark.parametrize(
    ("prefix", "reason"),
    [
        (["sh", "-c", '"$@"', "sh", sys.executable], "is not `python`"),
        ([sys.executable, "-E"], "ignores PYTHONPATH"),
    ],
)
def test_a_command_that_cannot_be_held_is_never_started_early(job, prefix, reason):
    job.start("open('effects', 'a').write('.'); seen = None", [*prefix, "train.py"])
    job.restart(standbys=0)
    assert (job.directory / "effects").read_text() == ".." and reason in job.reasons()


def test_the_installations_own_sitecustomize_still_runs(job):
    job.write("site-packages/sitecustomize.py", "import sys; sys.customized = True")
    assert job.start("import sys, heavy; seen = sys.customized").restart() == [True, True]


def test_on_a_terminal_the_restarted_script_reads_input_and_ends_at_ctrl_c(job):
    ours, theirs = pty.openpty()
    script = "import sys, heavy\nseen = [input(), heavy.IS_TERMINAL, sys.stdout.line_buffering]"
    job.write("train.py", script + FIRST_TRY_WAITS)
    login = python_command("""
        import fcntl, os, sys, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.execvp("env", ["env", "--default-signal", "-u", "PYTHONUNBUFFERED", *sys.argv[1:]])
    """)
    with subprocess.Popen(
        [*login, COMMAND, "run", sys.executable, "train.py"],
        stdin=theirs,
        stdout=theirs,
        stderr=subprocess.PIPE,
        cwd=job.directory,
        env=os.environ | job.variables,
        start_new_session=True,
    ) as run:
        try:
            os.write(ours, b"first\nsecond\n")
            eventually(lambda: job.tries() and standbys_of(run.pid))
            job.kill()
            eventually(lambda: len(job.tries()) == 2 and standbys_of(run.pid))
            os.write(ours, b"\x03")
            assert b"KeyboardInterrupt" in run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode == 128 + signal.SIGINT and job.loaded_early()
    assert [seen for _, seen in job.tries()] == [["first", True, True], ["second", True, True]]
    os.close(ours)
    os.close(theirs)


# As an older torchrun carries out --numa-binding, which needs a GPU.
NUMA_BINDING_TORCHRUN = """
import os
from torch.distributed.run import main
from torch.distributed.elastic.multiprocessing.api import SubprocessContext

def start_bound(context, start=SubprocessContext._start, cores=os.sched_getaffinity(0)):
    os.sched_setaffinity(0, [min(cores)])
    start(context)
    os.sched_setaffinity(0, cores)

SubprocessContext._start = start_bound
main()
"""


def test_torchrun_and_its_worker_are_both_warm_and_the_worker_gets_the_new_rendezvous(job):
    script = """
        import os, signal, heavy
        print("to the log", os.getpid(), flush=True)
        seen = {
            "port": os.environ["MASTER_PORT"],
            "errors": os.environ["TORCHELASTIC_ERROR_FILE"],
            "names": sorted(os.environ),
            "parent": open(f"/proc/{os.getppid()}/cmdline").read(),
            "session": os.getsid(0) == os.getpid(),
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "policy": os.sched_getscheduler(0),
            "cores": len(os.sched_getaffinity(0)),
        }
    """
    (job.directory / "torchrun.py").write_text(NUMA_BINDING_TORCHRUN)
    torchrun = [
        sys.executable,
        "torchrun.py",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    job.start(script, [*torchrun, "--log-dir=logs", "--redirects=1", "train.py"]).await_try(1, 2)
    parked = job.standbys()
    first, second = job.restart(standbys=2)
    assert job.tries()[1][0] in parked and job.loaded_early()
    assert job.reasons() == "restart 1, from the standby"
    assert second["cores"] == 1
    errors = second.pop("errors")
    assert first.pop("errors") != errors
    assert first | {"port": 0} == second | {"port": 0} and "torchrun" in second["parent"]
    log = (job.directory / errors).with_name("stdout.log")
    assert log.read_text() == f"heavy loads\nto the log {job.tries()[1][0]}\nheavy ends\n"
