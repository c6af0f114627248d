"""Three scenes go on side by side through seeded faults: a server, a bucket and a ring of machines.

In the second half of a long run, the processes that are watched for growth are no longer killed.
"""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import soak_job
from growth import census_of, growth_in, usage_of
from helpers import needs_mounts, stillframe_command
from machines import family_of, state_of
from object_store import IS_MINIO
from rings import BUILDS
from serving import ALICE, BOB, eventually
from settings import LONG
from store_proxy import FAULTS, flip_a_bit, reset
from valve import Valve

import stillframe

KEYS = (ALICE, BOB, "carol:" + "c3" * 32)
# Each scene ends its round of faults, so a short run has each of them once.
SECONDS = 1800 if LONG else 0
MIB = 2**20


class Job:
    """A soak_job.py. At each start it checks that it has lost no acknowledged step."""

    def __init__(self, log, url, way, hot_values, step_seconds, **variables):
        self.log, self.errors, self.url = log, log.with_suffix(".errors"), url
        words = [soak_job.__file__, url, log, way, hot_values, step_seconds]
        self.command, self.environment = [sys.executable, *map(str, words)], os.environ | variables
        self.log.touch()
        self.start()

    def start(self):
        with open(self.errors, "a") as errors:
            self.process = subprocess.Popen(self.command, stderr=errors, env=self.environment)

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, self.errors.read_text()[-3000:]

    def await_progress(self):
        size = self.log.stat().st_size
        eventually(lambda: self.log.stat().st_size > size or self.process.poll() is not None)
        assert self.process.poll() is None, self.errors.read_text()[-3000:]

    def listen_for(self, words):
        """Gives a function that says whether the job has complained so from now on."""
        size = self.errors.stat().st_size

        def has_complained():
            with open(self.errors, "rb") as errors:
                errors.seek(size)
                return words.encode() in errors.read()

        return has_complained

    def check_snapshots(self):
        rows, steps = stillframe.snapshots(self.url), soak_job.acknowledged(self.log)
        print(f"{self.log.name}: {len(steps)} snapshots were acknowledged")
        assert rows[-1].step >= steps[-1]
        assert all(soak_job.is_at(stillframe.load(self.url, r.step), r.step) for r in rows)
        stillframe_command("verify", self.url)


class Scene:
    """A subclass has faults(), await_progress(), sample() and finish()."""

    faults_at_once = 1

    def __init__(self):
        self.rng = random.Random(f"{type(self).__name__} {os.environ.get('STILLFRAME_SEED', 0)}")
        self.counts, self.samples = collections.Counter(), collections.defaultdict(list)
        self.jobs, self.watched = [], False

    def soak(self, failed):
        start, due = time.monotonic(), None
        try:
            while not failed.is_set():
                elapsed = time.monotonic() - start
                self.watched = LONG and elapsed > SECONDS / 2 and (self.watched or not due)
                self.await_progress()
                if self.watched or not LONG:
                    for name, sample in self.sample().items():
                        self.samples[name].append(sample)
                if elapsed > SECONDS and due == []:
                    break
                for _ in range(self.faults_at_once):
                    due = due or self.rng.sample(faults := self.faults(), len(faults))
                    time.sleep(self.rng.random() * (2 if LONG else 0.1))
                    (fault := due.pop())()
                    self.counts[fault.__name__] += 1
                    if not due:
                        break
            for job in self.jobs:
                job.kill()
        except BaseException:
            failed.set()
            raise


class Tenants(Scene):
    """Three jobs share a server. The first is never killed."""

    faults_at_once = 2

    def __init__(self, stack, serve, directory, monkeypatch):
        super().__init__()
        prefix, self.disk = stack.enter_context(small_disk(directory / "disk"))
        # A slot is made at its first use. In a larger pool, a late one would look like a leak.
        drive = directory / "disk/drive"
        self.server = serve("--pool", "24M", keys=KEYS, prefix=prefix, drive=drive)
        self.valve = stack.enter_context(contextlib.closing(Valve(self.server, float("inf"))))
        self.monkeypatch = monkeypatch
        for key, way in zip(KEYS, ("compress", "plain", "compress"), strict=True):
            log = directory / key.partition(":")[0]
            self.jobs.append(Job(log, self.valve.url, way, 100_000, 0.1, STILLFRAME_KEY=key))
            stack.callback(lambda job: job.process.kill(), self.jobs[-1])

    def faults(self):
        mild = [self.valve.cut, self.kill_job, self.fill_disk]
        return mild if self.watched else [*mild, self.kill_server]

    def kill_job(self):
        job = self.rng.choice(self.jobs[1:])
        job.kill()
        job.start()

    def kill_server(self):
        self.server.stop()
        self.server.start()

    def fill_disk(self):
        has_complained = self.jobs[0].listen_for("Free some space")
        with open(self.disk / "ballast", "wb", buffering=0) as ballast:

            def is_felt():
                with contextlib.suppress(OSError):
                    ballast.write(bytes(64 * MIB))
                return has_complained()

            eventually(is_felt)
        (self.disk / "ballast").unlink()

    def await_progress(self):
        for job in self.jobs:
            job.await_progress()

    def sample(self):
        folders = os.walk(self.disk / "drive")
        paths = [f"{folder}/{name}" for folder, _, names in folders for name in names]
        return {
            "the server": usage_of(self.server.process.pid),
            "its job": usage_of(self.jobs[0].process.pid),
            "its drive": census_of(paths),
        }

    def finish(self):
        for job, key in zip(self.jobs, KEYS, strict=True):
            self.monkeypatch.setenv("STILLFRAME_KEY", key)
            job.check_snapshots()


class Uploaders(Scene):
    """Jobs save in parts to a bucket, where some requests fail. Only the last is ever killed."""

    def __init__(self, stack, bucket, proxy, directory):
        super().__init__()
        self.bucket, self.proxy, self.begun = bucket, proxy, set()
        self.spoilers = [fault for fault in FAULTS.values() if IS_MINIO or fault is not flip_a_bit]
        self.dice = random.Random(self.rng.random())
        proxy.fault = self.spoil_some
        for way in ("compress", "plain") if LONG else ["plain"]:
            words = directory / way, bucket.url(way), way, 2_700_000, 1 if LONG else 0.3
            self.jobs.append(Job(*words, STILLFRAME_TIMEOUT="4"))
            stack.callback(lambda job: job.process.kill(), self.jobs[-1])

    def spoil_some(self, request):
        if self.dice.random() > 0.05:
            return None
        self.counts["spoil_request"] += 1
        return self.dice.choice(self.spoilers)(request)

    def faults(self):
        if not LONG:
            return [self.kill_job_in_upload]
        # moto's server keeps nothing across a kill.
        mild = [self.kill_job, self.kill_job_in_upload, self.outlast_timeout]
        return [*mild, self.kill_store] if IS_MINIO else mild

    def await_upload(self, job):
        start, part = len(self.proxy.seen), ("part", job.log.name)
        eventually(
            lambda: part in [(kind, key.partition("/")[0]) for kind, key in self.proxy.seen[start:]]
        )

    def kill_job(self):
        self.jobs[-1].kill()
        self.jobs[-1].start()

    def kill_job_in_upload(self):
        self.await_upload(self.jobs[-1])
        self.kill_job()

    def kill_store(self):
        self.bucket.store.stop()
        self.bucket.store.start()

    def outlast_timeout(self):
        """So the job can neither finish its upload nor abort it."""
        self.await_upload(self.jobs[0])
        has_complained = self.jobs[0].listen_for("cannot save")
        self.proxy.fault = reset
        eventually(has_complained)
        self.proxy.fault = self.spoil_some

    def await_progress(self):
        for job in self.jobs:
            job.await_progress()
        # A job that is never killed never reads its own snapshots.
        promised = soak_job.acknowledged(self.jobs[0].log)[-1]
        state = stillframe.load(self.jobs[0].url)
        assert state["step"][0] >= promised and soak_job.is_at(state, state["step"][0])

    def unfinished_uploads(self):
        """Of those begun before the last call. A restarted MinIO lists them only by their keys."""
        left = [upload for key in self.begun for upload in self.bucket.uploads(key)]
        seen, self.proxy.seen = self.proxy.seen, []
        self.begun = {*left, *(key for kind, key in seen if kind == "begin")}
        return left

    def sample(self):
        uploads = {"uploads": len(self.unfinished_uploads())}
        return {
            "the bucket's job": usage_of(self.jobs[0].process.pid),
            "the bucket": census_of(self.bucket.keys()) | uploads,
        }

    def finish(self):
        self.proxy.fault = lambda request: None
        for job in self.jobs:
            job.check_snapshots()
            # A run's next job clears away what the last one left.
            with stillframe.Checkpointer(job.url, {}, keep=1, fresh=True) as ckpt:
                ckpt.save(0)
        self.unfinished_uploads()
        assert self.unfinished_uploads() == [] and self.bucket.keys(".part") == []


class Machines(Scene):
    """A job on three machines saves to that bucket too. Its ranks check each byte they restore."""

    def __init__(self, start_ring, url):
        super().__init__()
        # A snapshot that a lost machine cuts off is awaited for seconds, so a short run has none.
        step_ms, every = (50, 40) if LONG else (10, 10**6)
        hosts = [{"STILLFRAME_S3_MODULE": str(BUILDS / "plain/libstillframe-s3.so")}] * 3
        self.ring = start_ring(
            [[0, 1], [2], [3]], hosts=hosts, location=url, step_ms=step_ms, every=every
        )
        self.best = 1  # no try has made a later step

    def faults(self):
        mild = [self.kill_rank, self.kill_supervisor, self.lose_machine]
        return [*mild, self.lose_all] if LONG and not self.watched else mild

    def choose_machine(self):
        """The hub and one other are watched."""
        return 2 if self.watched else self.rng.randrange(3)

    def protected_step(self):
        return max(record["protected"] for record in self.ring.records("step"))

    def expect(self, resumption, promised, sources):
        step, source = resumption
        assert step >= promised and source in sources
        self.counts[f"resumed from {source}"] += 1

    def kill_rank(self):
        promised, victim = self.protected_step(), self.rng.choice(self.ranks)
        self.ring.mark()
        os.kill(victim["pid"], signal.SIGKILL)
        self.expect(self.ring.resumption(), promised, ["memory", "peer", "store"])

    def kill_supervisor(self):
        promised, machine = self.protected_step(), self.ring.machines[self.choose_machine()]
        family = family_of(machine.process.pid)
        self.ring.mark()
        machine.kill()
        eventually(lambda: all(state_of(pid) in (None, "Z") for pid in family))
        machine.start()
        self.expect(self.ring.resumption(), promised, ["peer", "store"])

    def lose_machine(self):
        promised = self.protected_step()
        self.ring.lose(victim := self.choose_machine())
        self.expect(self.ring.replace(victim), promised, ["peer", "store"])

    def lose_all(self):
        def stored_steps():
            """The bucket may be away just now."""
            with contextlib.suppress(subprocess.CalledProcessError):
                return self.ring.stored_steps()

        promised = eventually(stored_steps)[-1]
        self.ring.lose(0, 1, 2)
        self.expect(self.ring.replace(0, 1, 2), promised, ["store"])

    def await_progress(self):
        self.best = max(self.best, self.ring.forget())
        # Beyond the best so far, or the supervisors would take the faults for a job that is stuck.
        self.ranks = self.ring.await_protection(self.best + 2)

    def sample(self):
        pids = [machine.process.pid for machine in self.ring.machines[:2]]
        return {
            name: usage_of(pid) | {"descendants": len(family_of(pid))}
            for name, pid in zip(("the hub", "another supervisor"), pids, strict=True)
        }

    def finish(self):
        self.ring.finish()


@contextlib.contextmanager
def small_disk(path):
    """Gives the prefix of a command that sees it, and its path for those that do not."""
    path.mkdir()
    mount = 'mount -t tmpfs -o size=64m none "$0" && echo && exec cat'
    command = ["unshare", "--mount", "sh", "-c", mount, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        prefix = "nsenter", f"--target={holder.pid}", "--mount"
        yield prefix, Path(f"/proc/{holder.pid}/root{path}")


@needs_mounts
@pytest.mark.timeout(SECONDS + 900)
def test_nothing_acknowledged_is_lost_and_nothing_grows(
    serve, bucket, proxy, start_ring, tmp_path, monkeypatch
):
    with contextlib.ExitStack() as stack:
        scenes = [
            Machines(start_ring, bucket.url()),
            Tenants(stack, serve, tmp_path, monkeypatch),
            Uploaders(stack, bucket, proxy, tmp_path),
        ]
        failed = threading.Event()
        with ThreadPoolExecutor() as pool:
            others = [pool.submit(scene.soak, failed) for scene in scenes[:-1]]
            # MinIO dies with the thread that has restarted it, so this scene stays here.
            scenes[-1].soak(failed)
            for other in others:
                other.result()
        for scene in scenes:
            print(f"{type(scene).__name__}: {dict(scene.counts)}")
            scene.finish()
    if LONG:
        samples = [item for scene in scenes for item in scene.samples.items()]
        assert [line for item in samples for line in growth_in(*item)] == []
