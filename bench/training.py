"""What a save costs a running training loop, and how long a cold restore takes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import savers
from .disk import RawDisk, forget_cached
from .progress import note
from .savers import PEERS, Saver, Stillframe
from .workload import Workload

MAX_REFERENCE_STEPS = 20


@dataclass
class Row:
    name: str
    lost: list[float] = field(default_factory=list)
    durable: list[float] = field(default_factory=list)
    restore: list[float] = field(default_factory=list)


def _window(workload: Workload, saver: Saver) -> tuple[float, int]:
    """A save, and steps until it is durable. Returns the seconds and the steps."""
    start, steps, durable = time.perf_counter(), 0, False

    def before_update() -> None:
        """Asking here, while the GPU has backward work queued, costs the loop nothing."""
        nonlocal durable
        saver.before_update()
        durable = saver.is_durable()

    saver.save()
    while not durable:
        workload.train_step(before_update)
        steps += 1
    # One more, to count what follows a commit, such as pruning.
    workload.train_step()
    return time.perf_counter() - start, steps + 1


def _step_seconds(workload: Workload, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        workload.train_step()
    return (time.perf_counter() - start) / steps


def measure_save(workload: Workload, saver: Saver, row: Row) -> None:
    """Steps without a save run on both sides of the window, which cancels a drifting clock rate."""
    saver.clear()
    _step_seconds(workload, 4)
    before = _step_seconds(workload, 6)
    seconds, steps = _window(workload, saver)
    after = _step_seconds(workload, 6 if steps <= MAX_REFERENCE_STEPS else MAX_REFERENCE_STEPS)
    row.lost.append(seconds - steps * (before + after) / 2)
    if saver.durable_seconds:
        row.durable.append(saver.durable_seconds)


def measure_restore(workload: Workload, saver: Saver, row: Row, expected: list[int]) -> None:
    workload.forget()
    forget_cached(saver.directory)
    start = time.perf_counter()
    saver.restore()
    workload.synchronize()
    row.restore.append(time.perf_counter() - start)
    if workload.fingerprint() != expected:
        raise RuntimeError(f"{saver.name} restored other values than it saved")


def _save_and_wait(workload: Workload, saver: Saver) -> list[int]:
    saver.clear()
    saver.save()
    while not saver.is_durable():
        time.sleep(0.001)
    return workload.fingerprint()


def _host_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssA", "RssS")))


def _gpu_bytes_outside_torch(workload: Workload) -> int:
    if not workload.gpu:
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def measure_stillframe(
    workload: Workload, kind: type[Stillframe], directory: Path, rounds: int
) -> dict[str, Any]:
    """The raw disk takes turns with stillframe, since a drive's speed wanders."""
    first, warm, raw = Row(f"{kind.name}, very first"), Row(kind.name), Row("the disk alone")
    saver = kind(workload, directory / "stillframe")
    host, gpu = _host_bytes(), _gpu_bytes_outside_torch(workload)
    measure_save(workload, saver, first)
    note(f"the first save lost {first.lost[0] * 1000:.1f} ms")
    first_stats = saver.checkpointer.stats()
    disk = RawDisk(directory, workload.size_bytes())
    host_after = 0
    for number in range(rounds):
        measure_save(workload, saver, warm)
        note(f"save {number + 1} of {rounds} lost {warm.lost[-1] * 1000:.1f} ms")
        host_after = max(host_after, _host_bytes())
        if number % 2 == 0:
            for times, seconds in zip(
                (raw.durable, raw.restore), disk.write_and_read(), strict=True
            ):
                times.append(seconds)
    result = {
        "rows": [warm, first, raw],
        "host_bytes": host_after - host,
        "gpu_bytes": _gpu_bytes_outside_torch(workload) - gpu,
        "first_stats": first_stats,
        "stats": saver.checkpointer.stats(),
        "disk_trials": disk.trials,
    }
    expected = _save_and_wait(workload, saver)
    for _ in range(min(rounds, 3)):
        saver.stop()
        measure_restore(workload, saver, warm, expected)
    saver.close()
    return result


def measure_peers(workload: Workload, directory: Path, rounds: int) -> Iterator[Row]:
    for kind in PEERS:
        saver, row = kind(workload, directory / "peer"), Row(kind.name)
        for _ in range(kind.warm_up_saves):
            _save_and_wait(workload, saver)
        for _ in range(rounds if kind.warm_up_saves else 1):
            measure_save(workload, saver, row)
        if kind.restores:
            # The loop has moved on, so the first load gives the values that the second must.
            saver.restore()
            measure_restore(workload, saver, row, workload.fingerprint())
        saver.close()
        yield row


def measure(name: str, options: Any) -> dict[str, Any]:
    workload = Workload()
    _step_seconds(workload, 12)
    if name == "peers":
        return {"rows": list(measure_peers(workload, options.directory, min(options.rounds, 3)))}
    return measure_stillframe(workload, getattr(savers, name), options.directory, options.rounds)
