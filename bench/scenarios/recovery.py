"""The workload under `stillframe run`, with a memory snapshot at every step, and killed."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import stillframe
from bench.harness.journal import Journal
from bench.harness.options import Options
from bench.harness.server import COMMAND
from bench.harness.shapes import Shape
from bench.harness.workload import Workload
from bench.savers.floor import Floor

KILLS, BLOCKS, BLOCK_STEPS, STEPS_BEFORE_KILL = 3, 4, 8, 8


class Job:
    def __init__(self, directory: Path, shape: Shape) -> None:
        self.directory, self.journal = directory, Journal(directory)
        self.workload = Workload(shape)
        self.workload.synchronize()
        self.checkpointer = stillframe.Checkpointer(directory / "run", self.workload.state, keep=1)
        start = time.perf_counter()
        self.step = self.checkpointer.restore()
        self.workload.synchronize()
        if self.checkpointer.resumed:
            seconds = time.perf_counter() - start
            self.journal.record(
                restore=seconds, resumed=self.step, found=self.workload.fingerprint()
            )

    def train(self, steps: int, *, snapshots: bool = True) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self.workload.train_step()
            if snapshots:
                self.step += 1
                self.checkpointer.step(self.step)
        return time.perf_counter() - start

    def train_on_floor(self, floor: Floor) -> float:
        start = time.perf_counter()
        for _ in range(BLOCK_STEPS):
            self.workload.train_step(floor.before_update)
            floor.save()
        self.workload.train_step(floor.before_update)
        return time.perf_counter() - start

    def measure_throughput(self) -> None:
        """Each block has one more step, in which its last snapshot leaves the GPU."""
        self.train(2, snapshots=False)
        floor = Floor(self.workload, self.directory) if self.workload.gpu else None
        self.train(8)
        self.checkpointer.wait()
        self.train(8)
        self.train(1, snapshots=False)
        plain = self.train(BLOCK_STEPS + 1, snapshots=False)
        for _ in range(BLOCKS):
            kept, before = self.checkpointer.stats()["kept"], plain
            saving = self.train(BLOCK_STEPS) + self.train(1, snapshots=False)
            self.checkpointer.wait()
            if self.checkpointer.stats()["kept"] != kept + BLOCK_STEPS:
                raise RuntimeError(f"a snapshot was not kept: {self.checkpointer.stats()}")
            on_floor = [self.train_on_floor(floor)] if floor else []
            plain = self.train(BLOCK_STEPS + 1, snapshots=False)
            quiet = (before + plain) / 2
            self.journal.record(
                cost=(saving - quiet) / BLOCK_STEPS,
                floor=[(seconds - quiet) / BLOCK_STEPS for seconds in on_floor],
                step_seconds=quiet / (BLOCK_STEPS + 1),
            )

    def train_until_killed(self, seed: int) -> None:
        for number in range(10 * STEPS_BEFORE_KILL):
            start = time.perf_counter()
            self.workload.train_step()
            self.step += 1
            self.journal.record(finished=self.step, expected=self.workload.fingerprint())
            self.checkpointer.step(self.step)
            if number == STEPS_BEFORE_KILL:
                delay = random.Random(seed).random() * (time.perf_counter() - start)
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


def _train(directory: Path, shape: Shape) -> None:
    job = Job(directory, shape)
    restarts = len(job.journal.read("resumed"))
    if restarts == 0:
        job.measure_throughput()
    if restarts < KILLS:
        job.train_until_killed(restarts)


def measure_recovery(options: Options) -> dict[str, list[float]]:
    directory = options.directory
    job = [sys.executable, "-m", __name__, directory, options.shape.to_argument()]
    flags = ["--memory-every", "1", "--max-restarts", str(KILLS)]
    subprocess.run([*COMMAND, "run", *flags, "--", *job], check=True)
    found: dict[str, list[float]] = {
        key: [] for key in ("cost", "floor", "share", "restore", "lost")
    }
    expected, finished = {}, 0
    for record in Journal(directory).read():
        if "cost" in record:
            found["cost"].append(record["cost"])
            found["floor"] += record["floor"]
            found["share"].append(record["cost"] / (record["step_seconds"] + record["cost"]))
        elif "finished" in record:
            finished = record["finished"]
            expected[finished] = record["expected"]
        elif record["found"] != expected.get(record["resumed"]):
            raise RuntimeError(f"step {record['resumed']} came back with other values")
        else:
            found["restore"].append(record["restore"])
            found["lost"].append(finished - record["resumed"])
    return found


if __name__ == "__main__":
    _train(Path(sys.argv[1]), Shape.from_argument(sys.argv[2]))
