"""every="auto" while the link to its server is cut to a quarter, and restored. It needs root."""

import itertools
import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure

import stillframe
from bench.harness.links import link, namespace, run, set_rate
from bench.harness.server import Server, make_keys
from bench.harness.workload import Workload

PHASES = (("full rate", "400mbit", 80), ("a quarter", "100mbit", 160), ("restored", "400mbit", 120))


@dataclass
class Step:
    phase: str
    at: float
    seconds: float
    call_seconds: float
    busy: bool  # a snapshot was under way
    taken: bool
    interval: float
    reason: str
    stalled_seconds: float


@dataclass
class Phase:
    name: str
    snapshots: int
    interval: float  # at its end
    reason: str
    in_calls: float  # the share of its time
    lost: float  # the same, with all that steps beside a snapshot took longer
    longest_call: float
    stalled_seconds: float


def _train(location: str, client: str) -> list[Step]:
    """The background gets a core of its own, as it would beside a GPU."""
    torch.set_num_threads(1)
    workload, steps, numbers, taken = Workload(), [], itertools.count(1), 0
    for _ in range(10):
        workload.train_step()
    # Or the drive's endurance would set the interval, whatever the link does.
    with stillframe.Checkpointer(location, workload.state, keep=1, daily_bytes="1PB") as ckpt:
        start = time.perf_counter()
        for phase, rate, seconds in PHASES:
            set_rate(client, 0, rate)
            end = time.perf_counter() + seconds
            while (began := time.perf_counter()) < end:
                busy = ckpt.stats()["committed"] < taken
                workload.train_step()
                called = time.perf_counter()
                took = ckpt.step(next(numbers))
                now, stats = time.perf_counter(), ckpt.stats()
                taken += took
                news = (
                    stats[key] for key in ("interval_seconds", "interval_reason", "stalled_seconds")
                )
                steps.append(Step(phase, now - start, now - began, now - called, busy, took, *news))
    return steps


def _sum_up(name: str, steps: list[Step]) -> Phase:
    seconds = sum(step.seconds for step in steps)
    quiet = mean(step.seconds - step.call_seconds for step in steps if not step.busy)
    return Phase(
        name,
        sum(step.taken for step in steps),
        steps[-1].interval,
        steps[-1].reason,
        sum(step.call_seconds for step in steps) / seconds,
        1 - quiet * len(steps) / seconds,
        max(step.call_seconds for step in steps),
        steps[-1].stalled_seconds - steps[0].stalled_seconds,
    )


def _plot(steps: list[Step], path: Path) -> None:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    slow = [step.at for step in steps if step.phase == PHASES[1][0]]
    axes.axvspan(slow[0], slow[-1], color="0.9", label="the link at a quarter")
    axes.plot([step.at for step in steps], [step.interval for step in steps], label="interval")
    taken = [step.at for step in steps if step.taken]
    axes.plot(taken, [0] * len(taken), "^", clip_on=False, label="snapshot")
    axes.set(xlabel="seconds of training", ylabel="seconds", ylim=0)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def measure_schedule(directory: Path, plot: Path) -> list[Phase]:
    keys = make_keys(directory)
    with namespace("client") as client, namespace("server") as inside:
        server = Server(
            directory / "paced",
            *("--keys", keys, "--pool", "128M"),
            host=link(client, inside, 0, PHASES[0][1]),
            prefix=("ip", "netns", "exec", inside),
        )
        try:
            settings = f"STILLFRAME_KEY_FILE={keys}", "STILLFRAME_TRANSPORT=tcp"
            script = sys.executable, "-m", __name__, server.location, client
            output = run("ip", "netns", "exec", client, "env", *settings, *script)
        finally:
            server.close()
    steps = [Step(**step) for step in json.loads(output)]
    _plot(steps, plot)
    return [_sum_up(name, list(its)) for name, its in itertools.groupby(steps, lambda s: s.phase)]


if __name__ == "__main__":
    print(json.dumps([asdict(step) for step in _train(*sys.argv[1:])]))
