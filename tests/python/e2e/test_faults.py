"""A four-rank torchrun job under `stillframe run` lives through seeded faults, bit for bit."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import groupby

import pytest
from campaign_log import ask_to_end, endings_in, records_in
from helpers import flip_bit, run, stillframe_command
from serving import eventually
from settings import COMMAND, LONG, SUPPORT

import stillframe

JOB = [sys.executable, SUPPORT / "faulty_job.py"]
RANKS = 4


class Campaign:
    def __init__(self, kind, directory, server, bucket, seed):
        self.kind, self.directory, self.server, self.bucket = kind, directory, server, bucket
        self.location = (server or bucket).url() if server or bucket else directory / "run"
        self.rng = random.Random(seed)
        self.ended = None  # Only the last launcher to end, since a long campaign reuses pids.
        self.start()

    def start(self):
        with open(self.directory / "output", "a") as output:
            self.supervisor = subprocess.Popen(
                [
                    COMMAND,
                    "run",
                    "--memory-every=2",
                    *JOB,
                    self.kind,
                    self.location,
                    self.directory,
                ],
                stdout=output,
                stderr=output,
            )

    def latest(self, launcher):
        records = records_in(self.directory)
        return {r["rank"]: r for r in records if "step" in r and r["launcher"] == launcher}

    def best_step(self):
        return max((record.get("step", 0) for record in records_in(self.directory)), default=0)

    def await_progress(self):
        """Until two more snapshots are durable, so that a damaged one has one before it."""
        goal = self.best_step() + self.rng.randrange(10, 13)

        def ranks():
            assert self.supervisor.poll() is None, (self.directory / "output").read_text()[-5000:]
            records = records_in(self.directory)
            launcher = records[-1]["launcher"] if records else None
            latest = {} if launcher == self.ended else self.latest(launcher)
            there = len(latest) == RANKS and min(r["step"] for r in latest.values()) >= goal
            time.sleep(0 if there else 0.1)
            return there and latest

        self.ranks = eventually(ranks, 300)
        time.sleep(self.rng.random() / 20)

    def signal(self, pids, number=signal.SIGKILL):
        self.ended = self.ranks[0]["launcher"]
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def pids(self):
        return [record["pid"] for record in self.ranks.values()]

    def lose_the_machine(self):
        self.supervisor.kill()
        self.supervisor.wait()
        self.signal([*self.pids(), self.ranks[0]["launcher"]])

    def kill_one(self):
        self.signal([self.rng.choice(self.pids())])

    def kill_all(self):
        if self.rng.random() < 0.5:
            self.signal([*self.pids(), self.ranks[0]["launcher"]])
        else:
            self.lose_the_machine()
            self.start()

    def freeze_one(self):
        self.signal([self.rng.choice(self.pids())], signal.SIGSTOP)

    def kill_during_restore(self):
        trap = self.directory / f"trap-{self.rng.randrange(RANKS)}"
        trap.touch()
        self.kill_one()
        eventually(lambda: not trap.exists(), 300)

    def kill_server(self):
        self.server.stop()
        time.sleep(self.rng.random())
        self.server.start()

    def damage_one_part(self):
        self.lose_the_machine()
        time.sleep(0.3)
        newest = stillframe.snapshots(self.location)[-1]
        name = (
            f"{newest.name}.{self.rng.randrange(RANKS)}.{self.rng.choice(['0.data', 'manifest'])}"
        )
        if self.bucket:
            self.bucket.flip_bit(f"run/{name}.sf", self.rng.randrange(32))
        else:
            (path,) = (self.server.drive if self.server else self.directory).rglob(f"{name}.sf")
            flip_bit(path, self.rng.randrange(32))
        seen = len(records_in(self.directory))
        self.start()
        resumed = eventually(lambda: records_in(self.directory)[seen:], 300)[0]["resumed"]
        assert 0 < resumed < newest.step

    def finish(self):
        self.await_progress()
        ask_to_end(self.directory)
        assert self.supervisor.wait(300) == 0
        return endings_in(self.directory)


FAULTS = ["kill_one", "kill_all", "freeze_one", "kill_during_restore", "damage_one_part"]
IN_SMALL = {
    ("ddp", "server"): ["kill_server", "kill_one", "damage_one_part"],
    ("fsdp", "directory"): ["freeze_one", "kill_during_restore"],
}


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("store", ["directory", "server", "bucket"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_job_lives_through_faults_and_ends_on_the_same_bits(tmp_path, request, kind, store):
    seed = f"{kind} {store} {os.environ.get('STILLFRAME_SEED', 0)}"
    kinds = FAULTS + ["kill_server"] * (store == "server")
    faults = random.Random(seed).sample(kinds * 10, 50) if LONG else IN_SMALL.get((kind, store))
    if not faults:
        pytest.skip(f"{kind} on a {store} runs under make test-long")
    server = request.getfixturevalue("serve")() if store == "server" else None
    bucket = request.getfixturevalue("bucket") if store == "bucket" else None
    campaign = Campaign(kind, tmp_path, server, bucket, seed)
    try:
        for fault in faults:
            campaign.await_progress()
            getattr(campaign, fault)()
        endings = campaign.finish()
    finally:
        campaign.supervisor.kill()

    tries = groupby((r for r in records_in(tmp_path) if "resumed" in r), lambda r: r["launcher"])
    resumed = [{(r["resumed"], r["memory"]) for r in records} for _, records in tries]
    assert all(len({step for step, _ in found}) == 1 for found in resumed)
    steps, from_memory = zip(*map(min, resumed), strict=True)
    assert steps[0] == 0 and 0 not in steps[1:] and any(from_memory)
    stillframe_command("verify", campaign.location, "--step", endings[0][0] // 3 * 3)

    alone = tmp_path / "alone"
    alone.mkdir()
    (alone / "last").write_text(str(endings[0][0]))
    run([*JOB, kind, "", alone])
    assert len(endings) == RANKS and endings == endings_in(alone)
    print(f"{Counter(faults)}: {len(steps) - 1} resumptions, {sum(from_memory)} from memory")
