"""Several supervisors act as one. Their ranks are real, and sit out a failure as under NCCL."""

import json
import os
import signal
import socket
import ssl
import sys
from pathlib import Path

import pytest
from machines import Machine, family_of, free_port
from serving import eventually

import stillframe

RANK = """
import json, os, sys, time
import torch, torch.distributed as dist, stillframe

def tell(**facts):
    with open(f"told-{rank}", "a") as file:
        print(json.dumps(facts | {"pid": os.getpid(), "time": time.monotonic()}), file=file)

def obey(moment):
    # It runs what the test has left for this rank at that moment, once.
    if os.path.exists(path := f"{moment}-{rank}"):
        order = open(path).read()
        os.unlink(path)
        exec(order)

rank = int(os.environ["RANK"])
tell(started=True)
obey("start")
dist.init_process_group("gloo")
ckpt = stillframe.Checkpointer("run", {"x": torch.full([4], rank)}, every=1000)
step = ckpt.restore()
try:
    while True:
        obey("step")
        last = torch.tensor([os.path.exists("end")], dtype=torch.int32)
        dist.all_reduce(last)
        if last:
            break
        time.sleep(0.02)
        ckpt.step(step := step + 1)
        tell(step=step)
except (RuntimeError, stillframe.RanksError):
    time.sleep(1000)
obey("close")
ckpt.close()
obey("end")
"""


class Job:
    def __init__(self, directory, count, options, variables):
        self.directory, self.since = directory, [0] * count
        (directory / "rank.py").write_text(RANK)
        variables |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(count),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        words = ["--memory-every=1", *options, sys.executable, "rank.py"]
        self.machines = [
            Machine(directory / f"log-{n}", words, RANK=str(n), **variables) for n in range(count)
        ]

    def told(self, rank, key):
        path = self.directory / f"told-{rank}"
        rows = path.read_text().split("\n")[:-1] if path.exists() else []
        return [facts for facts in map(json.loads, rows) if key in facts]

    def await_training(self):
        """Until each rank has made some steps in a process that is newer than at the last call."""

        def trains(rank):
            assert self.machines[rank].process.poll() is None, self.machines[rank].text()
            steps = self.told(rank, "step")[-6:]
            return len(steps) == 6 and steps[0]["pid"] == steps[-1]["pid"] != self.since[rank]

        eventually(lambda: all(map(trains, range(len(self.machines)))))
        self.since = [self.told(rank, "step")[-1]["pid"] for rank in range(len(self.machines))]
        return self.machines

    def order(self, moment, rank, code):
        (self.directory / "order").write_text(code)
        (self.directory / "order").rename(self.directory / f"{moment}-{rank}")

    def end(self):
        (self.directory / "end").touch()
        for machine in self.machines:
            machine.ends_with(0)


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(*options, count=2, **variables):
        jobs.append(Job(tmp_path, count, options, variables))
        jobs[-1].await_training()
        return jobs[-1]

    yield start
    for machine in (machine for job in jobs for machine in job.machines):
        machine.kill()


def kinds(machine):
    return [
        event["event"]
        for event in machine.events()
        if event["event"] not in ("flushed", "cold_start", "protected")
    ]


def test_a_failure_on_one_machine_restarts_all_and_none_before_all_have_ended(start):
    job = start(count=3)
    hub, failing, slow = job.machines
    slow.process.send_signal(signal.SIGSTOP)
    os.kill(job.since[1], signal.SIGKILL)
    assert hub.await_event("failed")["machine"] == 1
    assert failing.await_event("failed")["rank"] == 1
    # The third machine's rank is still there, and would be in a new launcher's way.
    eventually(lambda: not Path(f"/proc/{job.since[0]}").exists())
    assert kinds(hub) == kinds(failing) == ["failed"]
    slow.process.send_signal(signal.SIGCONT)
    job.await_training()
    job.end()
    for machine in job.machines:
        assert kinds(machine) == ["failed", "restarting", "resumed", "summary"]
        assert machine.events("resumed")[0]["from"] == "memory"


def test_a_failure_at_start_up_or_after_the_others_have_finished_restarts_all(start):
    job = start()
    job.order("start", 1, "sys.exit(3)")
    job.order("step", 0, "os._exit(1)")
    job.await_training()
    job.order("end", 1, "time.sleep(3); sys.exit(4)")
    job.end()
    assert [event["machine"] for event in job.machines[0].events("failed")] == [None, 1, 1]
    assert len(job.told(1, "started")) == 4


def test_a_rank_that_ends_well_without_closing_fails_no_machine(start):
    job = start()
    job.order("close", 1, "ckpt.save(step).wait(); os._exit(0)")
    job.order("close", 0, "ckpt.save(step).wait(); time.sleep(1)")
    job.end()
    assert [kinds(machine) for machine in job.machines] == [["summary"]] * 2


def test_when_one_machine_gives_up_all_do_with_its_status_and_the_last_image_is_stored(start):
    job = start("--max-restarts=0")
    job.order("step", 1, "time.sleep(0.5); os._exit(7)")
    for machine in job.machines:
        assert kinds(machine.ends_with(7)) == ["failed", "gave_up", "summary"]
    assert (
        stillframe.snapshots(job.directory / "run")[-1].step >= job.told(1, "step")[-1]["step"] - 1
    )


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_machine_is_awaited_and_the_tries_meanwhile_do_not_count(start, lost):
    job = start("--max-restarts=1")
    survivor = job.machines[1 - lost]
    job.order("start", 1 - lost, "sys.exit(1)")
    job.machines[lost].kill()
    assert survivor.await_event("waiting")["machine"] == lost
    eventually(lambda: len(survivor.events("restarting")) == 2)
    job.machines[lost].start()
    job.await_training()
    job.end()
    assert survivor.events("failed")[0]["lost"]


def test_a_silent_machine_is_lost_and_under_slurm_none_is_awaited(start):
    job = start(SLURM_JOB_ID="42")
    hub, silent = job.machines
    for pid in (silent.process.pid, *family_of(silent.process.pid)):
        os.kill(pid, signal.SIGSTOP)
    hub.ends_with(200)
    assert hub.events("gave_up")[0]["reason"] == "machine_lost" and "restarting" not in kinds(hub)
    os.killpg(silent.process.pid, signal.SIGCONT)
    silent.ends_with(200)


def test_the_wait_for_a_machine_ends(start):
    hub, lost = start("--wait-for-machine=3s").machines
    lost.kill()
    assert kinds(hub.ends_with(200)) == [
        "failed",
        "waiting",
        "restarting",
        "failed",
        "gave_up",
        "summary",
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_one_supervisor_stops_all(start, number):
    job = start()
    job.machines[1].process.send_signal(number)
    for machine in job.machines:
        assert "restarting" not in kinds(machine.ends_with(128 + number))
        assert machine.events("stopped")[0]["saved"] == (number == signal.SIGTERM)


def listening_ports_of(pid):
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = (row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_they_listen_only_at_the_jobs_address_and_heed_nobody_without_the_secret(start):
    job = start()
    hub, member = job.machines
    addresses = [listening_ports_of(machine.process.pid) for machine in job.machines]
    assert list(map(len, addresses)) == [2, 1]
    failure = b"SF\x30\x00\x70\x00\x00\x00" + bytes(8) + b"\x01" * 8 + bytes(96)
    for host, port in (address.split(":") for address in (*addresses[0], *addresses[1])):
        assert host == "0100007F"
        with socket.create_connection(("127.0.0.1", int(port, 16))) as plain:
            plain.sendall(failure)
            with pytest.raises(OSError):
                while True:
                    plain.sendall(failure)
        with socket.create_connection(("127.0.0.1", int(port, 16))) as raw, pytest.raises(OSError):
            ssl._create_unverified_context().wrap_socket(raw)
    with pytest.raises(stillframe.Error, match="needs a key"):
        stillframe.snapshots(f"sf://127.0.0.1:{int(port, 16)}/memory")
    assert list((job.directory / "run").glob("step-0000000000.0-*")) == []
    job.end()
    assert kinds(hub) == kinds(member) == ["summary"]
