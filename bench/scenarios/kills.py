"""Useful steps per hour, for a job that is killed at seeded random moments.

stillframe runs under `stillframe run`. A peer is started again at once by a plain loop, and saves
at the interval that suits its own cost and these kills best.
"""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from bench import savers
from bench.harness.journal import Journal, await_job
from bench.harness.options import Options
from bench.harness.progress import note
from bench.harness.server import COMMAND
from bench.harness.shapes import Shape
from bench.harness.workload import Workload

UPTIME_SECONDS = {"reference": 40, "large": 150, "full": 150, "small": 10}
SHORTEST, LONGEST = 0.5, 1.5  # of the mean
NO_SAVER = "none"


def best_interval(lost: float, durable: float, uptime: float) -> float:
    """The seconds of training between saves that leave the most to resume from, on average.

    Young's and Daly's formulas would do if a save were short beside the uptime.
    """

    def saved(interval: float, life: float) -> float:
        period = max(interval + lost, durable)
        later_saves = (life - interval - durable) // period
        return 0 if later_saves < 0 else interval + later_saves * (period - lost)

    lives = [uptime * (SHORTEST + (LONGEST - SHORTEST) * n / 100) for n in range(101)]
    intervals = (uptime * n / 200 for n in range(1, 201))
    return max(intervals, key=lambda interval: sum(saved(interval, life) for life in lives))


class _Job:
    def __init__(self, directory: Path, shape: Shape) -> None:
        self.directory, self.workload = directory, Workload(shape)
        self.record = Journal(directory).record
        self.step = 0

    def begin(self, step: int) -> None:
        counts = {int(state["step"]) for state in self.workload.optim.state.values()} or {0}
        if counts != {step}:
            raise RuntimeError(f"resumed from step {step}, with an optimizer at {counts}")
        self.step = step
        self.record(resumed=step, pid=os.getpid())

    def train(self, saver: savers.Saver | None = None) -> None:
        self.workload.train_step(saver.before_update if saver else lambda: None)
        self.step += 1
        self.record(finished=self.step)


def _train_with_stillframe(job: _Job) -> None:
    import stillframe

    with stillframe.Checkpointer(job.directory / "run", job.workload.state, keep=1) as ckpt:
        job.begin(ckpt.restore())
        while True:
            job.train()
            ckpt.step(job.step)


def _train_with_peer(job: _Job, name: str, interval: float) -> None:
    """A snapshot is renamed once it is durable, and the older ones are removed beside training."""

    def durable() -> list[Path]:
        return sorted(job.directory.glob("step-*"))

    def remove(paths: list[Path]) -> None:
        for path in paths:
            shutil.rmtree(path.rename(path.with_name(f"stale-{os.getpid()}-{path.name}")))

    saver = savers.find(name)(job.workload, job.directory / "draft")
    stale = [*job.directory.glob("draft-*"), *job.directory.glob("stale-*")]
    threading.Thread(target=remove, args=(stale,)).start()
    if durable():
        saver.directory = durable()[-1]
        saver.restore()
    job.begin(int(saver.directory.name.removeprefix("step-")) if durable() else 0)
    due, saving = time.monotonic() + interval, None
    while True:
        job.train(saver)
        if not saving and time.monotonic() >= due and saver.is_durable():
            saving, saver.directory = job.step, job.directory / f"draft-{os.getpid()}"
            saver.save()
            due = time.monotonic() + interval
        if saving and saver.is_durable():
            saver.directory.rename(job.directory / f"step-{saving:010d}")
            threading.Thread(target=remove, args=(durable()[:-1],)).start()
            saving = None


def _await_life(number: int, journal: Journal, process: subprocess.Popen) -> dict[str, Any]:
    return await_job(lambda: journal.read("resumed")[number:], [process])[0]


def _await_step_after(since: float, journal: Journal, process: subprocess.Popen) -> float:
    def found() -> list[dict[str, Any]]:
        return [record for record in journal.read("finished") if record["time"] > since]

    return await_job(found, [process])[0]["time"]


def _undisturbed_steps_per_hour(directory: Path, command: list[Any], seconds: float) -> float:
    """Of a job that never saves, from its third step on."""
    journal = Journal(directory)
    with subprocess.Popen([*command, NO_SAVER]) as process:
        await_job(lambda: journal.read("finished")[2:], [process])
        time.sleep(seconds)
        process.kill()
    _, _, first, *_, last = journal.read("finished")
    (directory / "log").unlink()
    return (last["finished"] - first["finished"]) / (last["time"] - first["time"]) * 3600


def _kill(pid: int) -> None:
    job = psutil.Process(pid)
    if job.status() == psutil.STATUS_ZOMBIE:
        raise RuntimeError("the job ended before it was killed")
    for process in (job, *job.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def measure_kills(options: Options, part: str | None = None, saver: str = "") -> dict[str, Any]:
    """Of stillframe, or of a peer. The clock runs from the first life's start to the last one's."""
    directory, uptime = options.directory, options.uptime or UPTIME_SECONDS[options.shape.kind]
    # Not with -m, or DCP's writing process would import all this again.
    script = f"import sys, {__name__}; {__name__}.train(*sys.argv[1:])"
    command = [sys.executable, "-c", script, directory, options.shape.to_argument()]
    name, interval, undisturbed = "stillframe run", None, None
    if not part:
        undisturbed = _undisturbed_steps_per_hour(directory, command, uptime / 3)
        command = [*COMMAND, "run", "--max-restarts", str(options.kills), "--", *command]
    elif costs := options.earlier.get(part, {}).get("warm"):
        name = costs["name"]
        interval = best_interval(median(costs["lost"]), median(costs["durable"]), uptime)
        command += [saver, str(interval)]
    else:
        raise RuntimeError(f"its interval depends on the part {part}: run that, or --merge it")

    journal = Journal(directory)
    draw, lost_steps, restarts, next_steps = random.Random(options.seed), [], [], []
    uptimes = [uptime * draw.uniform(SHORTEST, LONGEST) for _ in range(options.kills)]
    process = subprocess.Popen(command)
    first = life = _await_life(0, journal, process)
    for number, seconds in enumerate(uptimes, 1):
        time.sleep(max(0, life["time"] + seconds - time.monotonic()))
        killed = time.monotonic()
        _kill(life["pid"])
        if part:
            process.wait()
            process = subprocess.Popen(command)
        life = _await_life(number, journal, process)
        *_, reached = (it for it in journal.read() if it["time"] < life["time"])
        lost_steps.append(reached.get("finished", reached.get("resumed")) - life["resumed"])
        restarts.append(life["time"] - killed)
        next_steps.append(_await_step_after(life["time"], journal, process) - killed)
        note(f"kill {number} cost {lost_steps[-1]} steps, and {restarts[-1]:.1f} s to restart")
    _kill(process.pid)  # the last life only had to show what was saved
    process.wait()
    return {
        "name": name,
        "steps_per_hour": life["resumed"] / (life["time"] - first["time"]) * 3600,
        "undisturbed": undisturbed,
        "interval": interval,
        "uptimes": uptimes,
        "lost_steps": lost_steps,
        "restarts": restarts,
        "next_steps": next_steps,
    }


def train(directory: str, shape: str, saver: str = "", interval: str = "") -> None:
    job = _Job(Path(directory), Shape.from_argument(shape))
    while saver == NO_SAVER:
        job.train()
    if saver:
        _train_with_peer(job, saver, float(interval))
    else:
        _train_with_stillframe(job)
