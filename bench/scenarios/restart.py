"""The time from kill -9 to the next finished step, on one machine and under two supervisors.

A job waits after its first steps until its standby is ready, so that few steps need comparing.
Then it trains on, and is killed at a seeded moment.
"""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from bench.harness.journal import Journal, await_job
from bench.harness.machines import free_port, start_machine
from bench.harness.options import Options
from bench.harness.progress import note
from bench.harness.server import COMMAND
from bench.scenarios import restart_job

COLD_KILLS = 2


def _parked(supervisors: list[subprocess.Popen]) -> int:
    count = 0
    for supervisor in supervisors:
        for process in psutil.Process(supervisor.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                count += process.name() == "sf-standby"
    return count


def _start(
    directory: Path, options: Options, kind: str, flags: list[str]
) -> list[subprocess.Popen]:
    directory.mkdir()
    job = ["-m", restart_job.__name__, directory, options.shape.to_argument(), kind]
    if kind == "alone":
        return [subprocess.Popen([*COMMAND, "run", *flags, "--", sys.executable, *job])]
    port = free_port()
    return [start_machine(node, port, flags, job) for node in range(2)]


def _finish(directory: Path, supervisors: list[subprocess.Popen], step: int) -> dict[int, Any]:
    (directory / "next").write_text(str(step))
    (directory / "next").rename(directory / "last")
    if any(statuses := [supervisor.wait() for supervisor in supervisors]):
        raise RuntimeError(f"the job ended with status {statuses}")
    return {record["rank"]: record["bits"] for record in Journal(directory).read("bits")}


def _kill_once(
    directory: Path, supervisors: list[subprocess.Popen], parked: int, rank: int, delay: float
) -> dict[str, float]:
    journal, since = Journal(directory), time.monotonic()

    def next_with(key: str, count: int = 1) -> dict[str, Any]:
        def found() -> list[dict[str, Any]]:
            return [r for r in journal.read(key) if r["rank"] == rank and r["time"] > since][
                count - 1 :
            ]

        return await_job(found, supervisors)[0]

    await_job(
        lambda: (
            len(list(directory.glob("paused-*"))) == len(supervisors)
            and _parked(supervisors) >= parked
        ),
        supervisors,
    )
    since = time.monotonic()
    for paused in directory.glob("paused-*"):
        paused.unlink()
    victim = next_with("step", restart_job.STEPS_BEFORE_PAUSE)["pid"]
    # A try that gets no further than the one before is restarted only after a pause.
    best = max((r["step"] for r in journal.read("step") if r["time"] < since), default=0)
    await_job(lambda: journal.read("step")[-1]["step"] > best + 1, supervisors)
    time.sleep(delay)
    killed = since = time.monotonic()
    os.kill(victim, 9)
    moments = {"script": next_with("script")["time"]}
    since = moments["script"]
    moments |= {key: next_with(key)["time"] for key in ("built", "resumed", "step")}
    return {key: moment - killed for key, moment in moments.items()}


def _measure(
    options: Options, name: str, kind: str, kills: int, warm: bool = True
) -> dict[str, Any]:
    directory, draw = options.directory / name.replace(" ", "-"), random.Random(options.seed)
    supervisors = _start(directory, options, kind, [] if warm else ["--no-standby"])
    parked, row = warm * (1 if kind == "alone" else 4), {"name": name}
    for number in range(kills):
        found = _kill_once(
            directory, supervisors, parked, (number + 1) % len(supervisors), draw.random()
        )
        note(f"{name}: " + ", ".join(f"{key} at {at:.2f} s" for key, at in found.items()))
        for key, at in found.items():
            row.setdefault(key, []).append(at)
    await_job(lambda: len(list(directory.glob("paused-*"))) == len(supervisors), supervisors)
    last = Journal(directory).read("step")[-1]["step"] + 2
    bits = _finish(directory, supervisors, last)
    if kind != "alone":
        undisturbed = directory / "undisturbed"
        if bits != _finish(undisturbed, _start(undisturbed, options, kind, ["--no-standby"]), last):
            raise RuntimeError(f"{name} ended on other bits than a job that was never killed")
        note(f"{name}: the same bits after {last} steps")
    shutil.rmtree(directory)
    return row


def measure_restart(options: Options) -> dict[str, Any]:
    warm = _measure(options, "With the standby", "alone", options.kills)
    cold = _measure(
        options, "With --no-standby", "alone", min(options.kills, COLD_KILLS), warm=False
    )
    return {"rows": [warm, cold]}


def measure_machines(options: Options) -> dict[str, Any]:
    kinds = {"ddp": "Two supervisors, DDP", "fsdp": "Two supervisors, FSDP2"}
    return {"rows": [_measure(options, name, kind, options.kills) for kind, name in kinds.items()]}
