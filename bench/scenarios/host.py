"""Saving host tensors: one large state beside dd, and very many small tensors beside torch.save."""

import itertools
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import stillframe

SMALL_TENSORS = 50_000


def _take_turns(
    directory: Path,
    rounds: int,
    ways: dict[str, Callable[[Path], Any]],
    state: dict[str, torch.Tensor],
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in ways}
    target = directory / "host"
    for _ in range(rounds):
        for name, way in ways.items():
            # What has not changed would not be written again.
            for tensor in state.values():
                tensor += 1
            target.mkdir()
            os.sync()
            start = time.perf_counter()
            way(target)
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(target)
    return times


def _dd(target: Path) -> None:
    options = ["bs=16M", "count=64", "oflag=direct", "conv=fsync", "status=none"]
    subprocess.run(["dd", "if=/dev/zero", f"of={target / 'dd'}", *options], check=True)


def _torch_save(state: Any, target: Path) -> None:
    torch.save(state, target / "state")


def measure_host(directory: Path, rounds: int) -> dict[str, list[float]]:
    large = {f"layer{n}": torch.randn(2**22) for n in range(64)}
    small = {f"layer{n}": torch.randn(16) for n in range(SMALL_TENSORS)}
    steps = itertools.count(1)
    with stillframe.Checkpointer(directory / "warm", large, keep=1) as warm:
        warm.save(0).wait()
        times = _take_turns(
            directory,
            rounds,
            {
                "1 GiB: dd oflag=direct conv=fsync": _dd,
                "1 GiB: stillframe.save": lambda target: stillframe.save(large, target),
                "1 GiB: Checkpointer.save().wait(), warm": lambda _: warm.save(next(steps)).wait(),
            },
            large,
        )
    shutil.rmtree(directory / "warm")
    return times | _take_turns(
        directory,
        rounds,
        {
            f"{SMALL_TENSORS:,} tensors: torch.save, no fsync": lambda to: _torch_save(small, to),
            f"{SMALL_TENSORS:,} tensors: stillframe.save": lambda to: stillframe.save(small, to),
        },
        small,
    )
