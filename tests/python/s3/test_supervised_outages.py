"""`stillframe run` holds its images through an outage of a bucket or a server."""

import json
import signal
import subprocess

import pytest
from helpers import python_command, steps_in
from settings import COMMAND
from store_proxy import Reset

import stillframe

JOB = """
import os, signal, sys
import numpy as np, stillframe
state = {"x": np.zeros(9)}
ckpt = stillframe.Checkpointer(sys.argv[1], state, every=10, outage_seconds=int(sys.argv[2]))
done = ckpt.restore()
for step in range(done + 1, 14):
    state["x"][:] = step
    ckpt.step(step)
ckpt.wait()
if done == 0:
    print(flush=True)
    if sys.stdin.readline() == "crash\\n":
        os.kill(os.getpid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGTERM)
    ckpt.step(14)
"""


def refuse(request):
    raise Reset


class Outage:
    """A job that has step 13 in memory and step 10 stored, and whose store then goes away."""

    def __init__(self, url, leave, come_back):
        self.url, self.leave, self.come_back, self.events = url, leave, come_back, []

    def start(self, ending, *options, outage_seconds=600):
        words = [COMMAND, "run", "--json", "--no-standby", "--memory-every=1", *options]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        job = python_command(JOB, self.url, outage_seconds)
        self.process = subprocess.Popen([*words, *job], text=True, **pipes)
        assert self.process.stdout.readline()
        self.leave()
        print(ending, file=self.process.stdin, flush=True)

    def await_event(self, name):
        for line in self.process.stderr:
            self.events += [json.loads(line)] if line.startswith('{"') else []
            if self.events and self.events[-1]["event"] == name:
                return self.events[-1]
        raise AssertionError(self.events)

    def finish(self):
        self.await_event("summary")
        self.process.communicate()
        return self.process.returncode


@pytest.fixture(params=["bucket", "server"])
def outage(request, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    if request.param == "server":
        server = request.getfixturevalue("serve")()
        made = Outage(server.url(), server.stop, server.start)
    else:
        proxy, url = request.getfixturevalue("proxy"), request.getfixturevalue("bucket").url()
        passing = proxy.fault
        made = Outage(
            url, lambda: setattr(proxy, "fault", refuse), lambda: setattr(proxy, "fault", passing)
        )
    yield made
    made.process.kill()


@pytest.mark.parametrize(("restarts", "status"), [(1, 0), (0, 137)])
def test_a_crash_in_an_outage_loses_nothing(outage, restarts, status):
    outage.start("crash", f"--max-restarts={restarts}")
    assert outage.await_event("outage")["location"] == outage.url
    outage.come_back()
    assert outage.finish() == status
    assert steps_in(outage.url)[-1] == 13 and stillframe.load(outage.url)["x"].min() == 13
    resumed = [(it["step"], it["from"]) for it in outage.events if it["event"] == "resumed"]
    assert resumed == [(13, "memory")] * restarts


@pytest.mark.parametrize("outage", ["server"], indirect=True)
@pytest.mark.parametrize("end", ["signal", "limit"])
def test_the_wait_ends_at_a_signal_or_at_the_jobs_limit(outage, end):
    outage.start("crash", outage_seconds=1 if end == "limit" else 600)
    outage.await_event("outage")
    if end == "signal":
        outage.process.send_signal(signal.SIGTERM)
    assert not outage.await_event("flushed")["saved"]
    assert outage.finish() == (143 if end == "signal" else 1)


def test_a_stop_whose_snapshot_failed_is_not_said_to_be_saved(outage):
    outage.start("stop")
    stopped = outage.await_event("stopped")
    assert (stopped["step"], stopped["saved"]) == (14, False) and "not saved" in stopped["message"]
    assert outage.finish() == 143
