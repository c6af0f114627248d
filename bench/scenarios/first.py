"""What a process's first snapshot costs under default settings, and the set-up before it."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import stillframe
from bench.harness.loop import Loop, Row
from bench.harness.options import Options
from bench.harness.progress import note
from bench.harness.shapes import Shape
from bench.harness.workload import Workload
from bench.savers.own import Stillframe


class _First(Stillframe):
    def open(self) -> stillframe.Checkpointer:
        return stillframe.Checkpointer(self.location(), self.workload.state)

    def save(self) -> None:
        """The call at which the schedule takes its first snapshot has been made already."""


def _sample(shape: Shape, directory: Path) -> dict[str, float]:
    workload = Workload(shape)
    saver = _First(workload, directory)
    start = time.perf_counter()
    checkpointer = saver.checkpointer = saver.open()
    checkpointer.restore()
    opening = time.perf_counter() - start
    loop = Loop(workload)
    calls, steps, before = [], [], fmean(loop.quiet)
    while True:
        saver.step += 1
        start = time.perf_counter()
        taken = checkpointer.step(saver.step)
        calls.append(time.perf_counter() - start)
        if taken:
            break
        steps.append(loop.step())
    row, loop.saver = Row("the first snapshot"), saver
    loop.save(row)
    note(f"its calls took {', '.join(f'{seconds * 1000:.1f}' for seconds in calls)} ms")
    checkpointer.close()
    return {
        "lost": calls[-1] + row.lost[0],
        "call": calls[-1],
        "next_step": row.next_step[0],
        "opening": opening,
        "preparing": sum(calls[:-1]) + sum(steps) - len(steps) * before,
        "at_step": len(calls),
    }


def measure_first(options: Options) -> dict[str, list[float]]:
    """Each sample has a process of its own, forked before this one has touched a GPU."""
    samples = []
    for _ in range(min(options.rounds, 3)):
        with (
            TemporaryDirectory(dir=options.directory) as directory,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        ):
            samples.append(pool.submit(_sample, options.shape, Path(directory)).result())
    return {key: [sample[key] for sample in samples] for key in samples[0]}
