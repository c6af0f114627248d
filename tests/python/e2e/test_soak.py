"""Three tenants on one server, through kills, a disk that fills and connections that drop."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import pytest
import soak_job
from helpers import needs_mounts, stillframe_command
from serving import ALICE, BOB, eventually
from settings import LONG
from valve import Valve

import stillframe

KEYS = (ALICE, BOB, "carol:" + "c3" * 32)
SECONDS = 1800 if LONG else 4
MIB = 2**20


class Tenant:
    def __init__(self, key, url, directory, compress):
        name = key.partition(":")[0]
        self.key, self.log, self.errors = key, directory / name, directory / f"{name}.errors"
        self.command = [sys.executable, soak_job.__file__, url, self.log, compress]
        self.log.touch()
        self.start()

    def start(self):
        with open(self.errors, "a") as errors:
            environment = os.environ | {"STILLFRAME_KEY": self.key}
            self.process = subprocess.Popen(self.command, stderr=errors, env=environment)

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, self.errors.read_text()[-3000:]

    def await_progress(self):
        size = self.log.stat().st_size
        eventually(lambda: self.log.stat().st_size > size or self.process.poll() is not None)
        assert self.process.poll() is None, self.errors.read_text()[-3000:]


@pytest.fixture
def small_disk(tmp_path):
    """Gives the prefix of a command that sees it, and its path for those that do not."""
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=64m none "$0" && echo && exec cat'
    command = ["unshare", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        prefix = "nsenter", f"--target={holder.pid}", "--mount"
        yield prefix, Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


def assert_flat(name, samples):
    """The last quarter against the second. The first is for warming up."""
    quarter = len(samples) // 4
    before, after = (
        [median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"{name}: bytes of memory and descriptors went from {before} to {after}")
    assert after[0] - before[0] < 8 * MIB and after[1] - before[1] <= 4


@needs_mounts
@pytest.mark.timeout(SECONDS + 900)
def test_nothing_acknowledged_is_lost_and_nothing_grows(serve, small_disk, tmp_path, monkeypatch):
    (prefix, disk), rng = small_disk, random.Random(0)
    # A slot is made at its first use. In a larger pool, a late one would look like a leak.
    server = serve("--pool", "24M", keys=KEYS, prefix=prefix, drive=tmp_path / "disk/drive")
    valve = Valve(server, float("inf"))
    ways = "compress", "plain", "compress"
    tenants = [Tenant(key, valve.url, tmp_path, way) for key, way in zip(KEYS, ways, strict=True)]

    def kill_job():
        """Never the first, whose memory is watched."""
        tenant = rng.choice(tenants[1:])
        tenant.kill()
        tenant.start()

    def kill_server():
        server.stop()
        server.start()

    def fill_disk():
        size = tenants[0].errors.stat().st_size
        with open(disk / "ballast", "wb", buffering=0) as ballast:

            def is_felt():
                with contextlib.suppress(OSError):
                    ballast.write(bytes(64 * MIB))
                return b"Free some space" in tenants[0].errors.read_bytes()[size:]

            eventually(is_felt)
        (disk / "ballast").unlink()

    counts, samples, start = collections.Counter(), [], time.monotonic()
    try:
        while (elapsed := time.monotonic() - start) < SECONDS or len(counts) < 4:
            # The server lives through the second half, so that a leak would show.
            watched = LONG and elapsed > SECONDS / 2
            faults = [valve.cut, kill_job, fill_disk] + [kill_server] * (not watched)
            for tenant in tenants:
                tenant.await_progress()
            if watched:
                samples.append(soak_job.usage(server.process.pid))
            for fault in rng.sample(faults, 2):
                time.sleep(rng.random() * (2 if LONG else 0.1))
                fault()
                counts[fault.__name__] += 1
    finally:
        for tenant in tenants:
            tenant.process.kill()
        valve.close()

    print(dict(counts))
    for tenant in tenants:
        tenant.kill()
        monkeypatch.setenv("STILLFRAME_KEY", tenant.key)
        rows, steps = stillframe.snapshots(server.url()), soak_job.acknowledged(tenant.log)
        print(f"{tenant.log.name}: {len(steps)} snapshots were acknowledged")
        assert rows[-1].step >= steps[-1][0]
        assert all(soak_job.is_at(stillframe.load(server.url(), r.step), r.step) for r in rows)
        stillframe_command("verify", server.url())
    if LONG:
        assert_flat("the server", samples)
        assert_flat("a job", [row[1:] for row in soak_job.acknowledged(tenants[0].log)])
