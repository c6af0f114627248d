import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from helpers import python_command, run_python
from helpers import stillframe_command as command
from machines import state_of
from serving import eventually
from settings import COMMAND, LONG

PRELUDE = """
import os, signal, subprocess, sys, time
import numpy as np
import stillframe

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def train(last, location="run"):
    ckpt = stillframe.Checkpointer(location, {"w": np.zeros(4)}, every=5)
    done = ckpt.restore()
    for step in range(done + 1, last + 1):
        ckpt.step(step)
    ckpt.wait()
    return ckpt, done
"""
# A launcher that does not pass on signals, and does not notice a death.
DEAF = ["sh", "-c", '"$@" & wait; test -e done || exec sleep 100', "sh"]


def job(code):
    return python_command(PRELUDE + textwrap.dedent(code))


class Run(subprocess.Popen):
    def line(self):
        return self.stdout.readline().decode().strip()

    def finish(self, status, *kinds):
        self.out, self.log = (text.decode() for text in self.communicate(timeout=200))
        events = [json.loads(row) for row in self.log.splitlines() if row.startswith('{"event"')]
        assert self.returncode == status, self.log
        if events:
            *events, self.summary = events
            assert self.summary["event"] == "summary", self.log
        assert [event["event"] for event in events] == list(kinds), self.log
        return events


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(*words, prefix=(), **options):
        # A CI runner may ignore these, which the job would inherit.
        defaults = ["env", "--default-signal=INT,HUP,QUIT"]
        words = [*defaults, *prefix, COMMAND, "run", "--json", "--no-memory", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        runs.append(Run(words, cwd=tmp_path, start_new_session=True, **pipes, **options))
        return runs[-1]

    yield start
    for run in runs:
        with run:
            run.kill()


def test_a_crash_is_restarted_and_its_cost_is_told(start):
    run = start(
        *job("""
        ckpt, done = train(12)
        done or os.kill(os.getpid(), signal.SIGSEGV)
        say("finished from", done)
    """)
    )
    failed, restarting, resumed = run.finish(0, "failed", "restarting", "resumed")
    assert run.out == "finished from 10\n"
    assert (failed["signal"], failed["status"], failed["rank"]) == ("SIGSEGV", 139, 0)
    assert failed["message"].endswith("died, and the job was killed by SIGSEGV, after step 12")
    assert restarting["delay_seconds"] == 0
    assert (resumed["step"], resumed["from"], resumed["lost_steps"]) == (10, "store", 2)
    assert resumed["message"].startswith("resumed from step 10 (store); lost 2 steps and ")


def test_goodput_gives_each_second_to_its_cause_in_the_stats_and_at_the_end(start):
    run = start(
        *job("""
        import json
        time.sleep(0.3)
        ckpt = stillframe.Checkpointer("run", {"w": np.zeros(4)}, every=5)
        for step in range(ckpt.restore() + 1, 11):
            time.sleep(0.1)
            ckpt.step(step)
            ckpt.wait()
            step < 8 or ckpt.resumed or os._exit(1)
        say(json.dumps(ckpt.stats()))
        time.sleep(0.2)
    """)
    )
    run.finish(0, "failed", "restarting", "resumed")
    stats, summary = json.loads(run.out), run.summary
    least = {"progress": 1.0, "startup": 0.3, "restart": 0.3, "redone": 0.3, "snapshot": 1e-5}
    for use, seconds in least.items():
        assert seconds <= stats[f"{use}_seconds"] == pytest.approx(summary[f"{use}_seconds"], 1e-4)
    whole = sum(stats[f"{use}_seconds"] for use in least)
    assert stats["goodput"] == pytest.approx(stats["progress_seconds"] / whole)
    assert summary["ending_seconds"] >= 0.2
    assert summary["seconds"] == pytest.approx(whole + summary["ending_seconds"], 1e-4)
    assert summary["goodput"] == pytest.approx(stats["progress_seconds"] / summary["seconds"], 1e-4)


def test_a_restart_after_the_last_step_counts_as_one(start):
    run = start(*job("time.sleep(0.3); train(5)[1] or os._exit(1)"))
    run.finish(0, "failed", "restarting", "resumed")
    assert run.summary["restart_seconds"] >= 0.3


def test_without_a_supervisor_start_up_counts_from_the_start_of_the_process(tmp_path):
    code = "import time; time.sleep(0.3)" + PRELUDE + "say(train(3)[0].stats()['startup_seconds'])"
    since = time.monotonic()
    assert 0.3 <= float(run_python(code, cwd=tmp_path).stdout) <= time.monotonic() - since + 0.02


def test_max_restarts_holds_even_with_progress(start):
    run = start("--max-restarts=1", *job("train(10 if os.path.exists('run') else 5); sys.exit(3)"))
    events = run.finish(3, "failed", "restarting", "resumed", "failed", "gave_up")
    assert (events[3]["step"], events[3]["rank"], events[4]["reason"]) == (10, None, "max_restarts")


def test_a_job_that_never_steps_is_given_up_on_and_keeps_its_words():
    result = command("run", "sh", "-c", 'echo "$@"; exit 9', "sh", "--json", "a  $b", status=9)
    assert result.stdout == "--json a  $b\n" * 2
    assert "stillframe run: the job exited with status 9, before its first step\n" in result.stderr
    assert "stillframe run: giving up: 2 tries in a row" in result.stderr


@pytest.mark.parametrize(
    "words",
    [[sys.executable], [sys.executable, "-uX", "dev", "-", "a"], ["bash"], ["sh", "-es", "a"]],
)
def test_a_program_from_stdin_is_not_restarted_to_a_false_success(words):
    program = "raise SystemExit(3)" if words[0] == sys.executable else "exit 3"
    assert "Put it in a file" in command("run", *words, input=program, status=3).stderr


def test_what_cannot_start_is_not_tried_again(start, tmp_path):
    (event,) = start("--", "no\nsuch").finish(127, "cannot_start")
    assert r'cannot start "no\x0asuch"' in event["message"]
    start("--", tmp_path).finish(126, "cannot_start")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--"], "expected -- COMMAND"),
        (["--max-restarts", "-1", "true"], "needs a whole number"),
        (["--memory-every", "0", "true"], "above 0"),
        (["--memory-every", "1", "--no-memory", "true"], "not both"),
    ],
)
def test_wrong_usage(words, complaint):
    assert complaint in command("run", *words, status=2).stderr


STRAGGLERS = """
    (trap '' TERM; setsid env -i sleep 100 & echo $!)
    sleep 100 & kill -STOP $!; echo $!
"""


@pytest.mark.parametrize("status", [0, 1])
def test_nothing_of_the_job_is_left(start, status):
    run = start("--grace=0", "--max-restarts=0", "sh", "-c", f"{STRAGGLERS} exit {status}")
    run.finish(status, *["failed", "gave_up"] * status)
    assert [state_of(pid) for pid in run.out.split()] == [None, None]


def test_a_helper_may_finish_after_success_and_the_shells_own_child_is_spared(start):
    helper = "(trap 'sleep 0.1; echo flushed; exit' TERM; : >ready; sleep 100 & wait) &"
    shell = ["sh", "-c", 'sleep 100 >&- 2>&- & echo $!; exec "$@"', "sh"]
    run = start("sh", "-c", f"{helper} until test -e ready; do sleep 0.01; done", prefix=shell)
    run.finish(0)
    bystander, word = run.out.split()
    assert (word, state_of(bystander)) == ("flushed", "S")
    os.kill(int(bystander), signal.SIGKILL)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_killing_the_supervisor_ends_the_job(start, kill):
    run = start("sh", "-c", "(setsid sh -c 'echo $$; exec sleep 100' &); echo $$; exec sleep 100")
    pids = [run.line(), run.line()]
    kill(run.pid, signal.SIGKILL)
    eventually(lambda: all(state_of(pid) in (None, "Z") for pid in pids))


def test_a_dead_rank_ends_a_launcher_that_does_not_notice(start):
    run = start(
        *DEAF,
        *job("""
        ckpt, done = train(7)
        done or os._exit(1)
        open("done", "w").close()
    """),
    )
    failed, *_ = run.finish(0, "failed", "restarting", "resumed")
    assert (failed["rank"], failed["signal"], failed["hang"]) == (0, None, None)


@pytest.mark.parametrize("failure", ["1 / 0", "sys.exit(1)"])
def test_a_rank_that_fails_in_good_order_ends_those_that_it_leaves_in_a_collective(start, failure):
    both = 'export GLOO_SOCKET_IFNAME=lo; RANK=0 "$@" & RANK=1 "$@"; wait'
    code = f"""
        import torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
        with train(7)[0]:
            {failure} if rank else time.sleep(1000)
    """
    failed, _ = start("--max-restarts=0", "sh", "-c", both, "sh", *job(code)).finish(
        137, "failed", "gave_up"
    )
    assert (failed["rank"], failed["step"]) == (1, 7)


@pytest.mark.parametrize(
    ("stall", "hang"), [("time.sleep(100)", "overdue"), ("os.kill(os.getpid(), 19)", "frozen")]
)
def test_a_hang_is_restarted(start, stall, hang):
    run = start("--hang-after=1", *job(f"ckpt, done = train(5); done or {stall}"))
    failed, *_ = run.finish(0, "failed", "restarting", "resumed")
    assert (failed["hang"], failed["step"]) == (hang, 5)


PREEMPTIBLE = """
    def leave(number, frame):
        time.sleep(0.4)
        say("rank got", number)
        open("done", "w").close()
        sys.exit(128 + number)
    ckpt, _ = train(1)
    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGUSR1, leave)
    say("ready")
    time.sleep(100)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_preemption_reaches_the_ranks_and_not_the_launcher(start, number):
    run = start("sh", "-c", '"$@"; echo launcher lives; exit 1', "sh", *job(PREEMPTIBLE))
    assert run.line() == "ready"
    run.send_signal(number)
    run.finish(128 + number, "stopping", "stopped")
    assert run.out == f"rank got {number}\nlauncher lives\n"


def test_a_rank_may_save_after_the_signal_has_killed_its_launcher(start):
    run = start("--grace=0", "sh", "-c", 'setsid "$@" & wait', "sh", *job(PREEMPTIBLE))
    assert run.line() == "ready"
    os.killpg(run.pid, signal.SIGTERM)
    run.finish(143, "stopping", "stopped")
    assert run.out == "rank got 15\n"


@pytest.mark.parametrize(
    ("name", "exits", "status"),
    [("TERM", 5, 143), ("USR1", 0, 0), ("INT", 5, 5), ("HUP", 5, 5), ("QUIT", 5, 5)],
)
def test_other_signals_reach_the_command_and_nothing_restarts(start, name, exits, status):
    traps = f"trap 'echo noted' USR2; trap 'kill $!; exit {exits}' {name}"
    run = start("--grace=0", "sh", "-c", f"{traps}; sleep 100 & echo ready; wait; wait")
    assert run.line() == "ready"
    run.send_signal(signal.SIGUSR2)
    assert run.line() == "noted"
    run.send_signal(signal.Signals[f"SIG{name}"])
    run.finish(status, "stopping", *["stopped"] * bool(status))


def test_a_hang_while_stopping_still_ends(start):
    run = start("--hang-after=1", "sh", "-c", "trap '' TERM; echo ready; sleep 100")
    assert run.line() == "ready"
    run.terminate()
    run.finish(143, "stopping", "failed", "stopped")


def test_nohup_is_respected(start):
    run = start("sh", "-c", "kill -HUP $PPID; sleep 0.1", prefix=["nohup"], stdin=subprocess.PIPE)
    run.finish(0)


def test_on_a_terminal_the_job_reads_input_and_gets_ctrl_c_once(start):
    ours, theirs = pty.openpty()
    code = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR2])
        print(input(), flush=True)
        while (got := signal.sigwait([signal.SIGINT, signal.SIGUSR2])) == signal.SIGINT:
            print(got.name, flush=True)
        sys.exit(130)
    """
    take_terminal = python_command("""
        import fcntl, os, sys, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.execv(sys.argv[1], sys.argv[1:])
    """)
    run = start(*python_command(code), prefix=take_terminal, stdin=theirs)
    os.write(ours, b"typed\n")
    assert run.line() == "typed"
    # Held back, so that a second SIGINT could not merge with the first.
    run.send_signal(signal.SIGSTOP)
    eventually(lambda: state_of(run.pid) == "T")
    os.write(ours, b"\x03")
    assert run.line() == "SIGINT"
    run.send_signal(signal.SIGCONT)
    run.send_signal(signal.SIGUSR2)
    run.finish(130, "stopping", "stopped")
    assert run.out == ""
    os.close(ours)
    os.close(theirs)


def test_as_a_containers_first_process(start):
    container = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    code = """
        ckpt, done = train(5)
        done or os._exit(1)
        say(os.getppid())
        ckpt.close()
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(100)
    """
    run = start(*job(code), prefix=container)
    run.wait(60)
    events = [json.loads(row)["event"] for row in run.stderr if row.startswith(b"{")]
    assert (run.returncode, run.line(), events[-2]) == (143, "1", "stopped")
    assert "resumed" in events
    run = start("true", prefix=container[:-1])
    run.finish(1)
    assert "mount -t proc" in run.log


def torchrun(tmp_path, code):
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(code))
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]


def test_torchruns_workers_do_not_outlive_it(start, tmp_path):
    code = """
        ckpt, _ = train(5, "run" + os.environ["RANK"])
        say(os.getpid(), os.getppid())
        time.sleep(100)
    """
    run = start("--max-restarts=0", *torchrun(tmp_path, code))
    (first, launcher), (second, _) = run.line().split(), run.line().split()
    os.kill(int(launcher), signal.SIGKILL)
    failed, _ = run.finish(137, "failed", "gave_up")
    assert (failed["rank"], state_of(first), state_of(second)) == (None, None, None)


@pytest.mark.skipif(not LONG, reason="waits for over a minute")
def test_neither_an_evaluation_nor_a_wait_for_another_rank_is_a_hang(start, tmp_path):
    waiting = """
        import torch, torch.distributed as dist
        ckpt, _ = train(5, "run" + os.environ["RANK"])
        dist.init_process_group("gloo")
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
        for step in range(6, 20):
            dist.barrier()
            time.sleep(0.1)
            ckpt.step(step)
        dist.get_rank() or time.sleep(80)
        dist.barrier()
    """
    evaluation = """
        ckpt, _ = train(5)
        for step in range(6, 20):
            time.sleep(0.1)
            ckpt.step(step)
        subprocess.run(["timeout", "80", "sh", "-c", "while :; do :; done"])
    """
    idle, busy = start("--max-restarts=0", *torchrun(tmp_path, waiting)), start(*job(evaluation))
    idle.finish(0)
    busy.finish(0)
