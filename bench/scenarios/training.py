"""What a saver costs a running training loop, and how long its cold restore takes."""

import time
from typing import Any

from bench import savers
from bench.harness.disk import RawDisk, forget_cached
from bench.harness.loop import Loop, Row
from bench.harness.options import Options
from bench.harness.progress import keep, note
from bench.harness.workload import Workload
from bench.savers.floor import Floor


def _restore(saver: savers.Saver, expected: list[int]) -> float:
    saver.stop()
    saver.workload.forget()
    forget_cached(saver.directory)
    start = time.perf_counter()
    saver.restore()
    saver.workload.synchronize()
    seconds = time.perf_counter() - start
    if saver.workload.fingerprint() != expected:
        raise RuntimeError("it restored other values than it was given")
    note(f"restored in {seconds:.2f} s")
    return seconds


def _interval(kind: type[savers.Saver], options: Options) -> int | None:
    if options.interval is not None:
        return options.interval or None
    if kind.sets_interval:
        return 0
    interval = options.earlier.get("torch.save", {}).get("warm", {}).get("interval")
    if not interval:
        note("the share spent training is left out: it needs the part torch.save, or --interval")
    return interval


def measure_saver(
    name: str, options: Options, *, beside_disk: bool = False, beside_floor: bool = False
) -> dict[str, Any]:
    """The raw disk and the floor take turns with the saves, since a machine's speed wanders."""
    kind = savers.find(name)
    workload, interval = Workload(options.shape), _interval(kind, options)
    workload.train_step()
    workload.train_step()
    workload.fill_gpu()
    floor = Floor(workload, options.directory) if beside_floor and workload.gpu else None
    loop = Loop(workload)
    if workload.gpu and len(loop.plain_bytes) == 1:
        note("GPU memory is left out: libnvidia-ml.so.1 is missing, or does not answer")
    saver = loop.saver = kind(workload, options.directory / "snapshot")
    warm, first = Row(kind.name), Row(f"{kind.name}, first")
    raw = Row(f"the disk alone, beside {kind.name}")
    same = Row(f"the disk alone, on the files of {kind.name}")
    found: dict[str, Any] = {"warm": warm, "first": first}
    if floor:
        found["floor"] = Row(f"the floor, beside {kind.name}")
    # A slow first save would make the interval too long.
    for _ in range(1 if interval == 0 else kind.warm_up_saves):
        saver.clear()
        loop.save(first)
    if beside_disk:
        disk = RawDisk(options.directory, workload.size_bytes())
        found |= {"disk": raw, "same_files": same, "disk_trials": disk.trials}
        loop.settle()

    for left in reversed(range(options.rounds)):
        saver.clear()
        expected = workload.fingerprint()
        loop.save(warm, warm.interval or interval)
        if checkpointer := getattr(saver, "checkpointer", None):
            checkpointer.wait()  # for its pruning, since the disk may have room for only two
            found["stats"] = checkpointer.stats()
            if options.shape.kind == "large" and found["stats"]["unchanged_bytes"]:
                raise RuntimeError(f"some of the state did not change: {found['stats']}")
        if floor:
            loop.saver = floor
            loop.save(found["floor"])
            loop.saver = saver
        keep(found)
        if beside_disk and left % 2 == 0:
            raw.durable.append(disk.write())
            if left:
                disk.remove()
                loop.settle()

    for _ in range(min(options.rounds, options.restores) if kind.restores else 0):
        warm.restore.append(_restore(saver, expected))
        if saver.reading_seconds:
            warm.reading.append(saver.reading_seconds)
        if beside_disk:
            raw.restore.append(disk.read())
            same.restore.append(disk.read_files(saver.directory))
        keep(found)
    return found
