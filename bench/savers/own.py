import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import stillframe
from bench.harness.server import Server
from bench.harness.workload import Workload
from bench.savers import Saver
from stillframe._core.reader import Reading

LEFT_FREE_BYTES = 2**30


def timed_restore(checkpointer: stillframe.Checkpointer) -> tuple[int, float]:
    """The step, and the seconds that went into reading and checking its bytes."""
    read, seconds = Reading.read, 0.0

    def timed_read(reading: Reading) -> None:
        nonlocal seconds
        start = time.perf_counter()
        read(reading)
        seconds = time.perf_counter() - start

    with mock.patch.object(Reading, "read", timed_read):
        return checkpointer.restore(), seconds


class Stillframe(Saver):
    """It removes the snapshot before by itself, inside the timing."""

    name = "stillframe"
    warm_up_saves = 1
    checkpointer: stillframe.Checkpointer | None = None
    step = 0

    def open(self) -> stillframe.Checkpointer:
        return stillframe.Checkpointer(
            self.location(), self.workload.state, every=1, keep=1, **self.settings()
        )

    def settings(self) -> dict[str, Any]:
        return {}

    def location(self) -> Path | str:
        return self.directory

    def save(self) -> None:
        self.checkpointer = self.checkpointer or self.open()
        self.step += 1
        self.checkpointer.step(self.step)

    def is_durable(self) -> bool:
        if not self.checkpointer:
            return True
        stats = self.checkpointer.stats()
        if stats["dropped"] or stats["failed"]:
            raise RuntimeError(f"a snapshot was lost: {stats}")
        self.durable_seconds = stats["durable_seconds"]
        return stats["durable_step"] == self.step

    def clear(self) -> None:
        pass

    def stop(self) -> None:
        self.checkpointer.close()

    def restore(self) -> None:
        """As a new process would: a new Checkpointer, and an optimizer with no state."""
        self.workload.optim.state.clear()
        self.checkpointer = self.open()
        _, self.reading_seconds = timed_restore(self.checkpointer)


class Compressed(Stillframe):
    name = "stillframe, compressed"

    def settings(self) -> dict[str, Any]:
        return {"compress": True}


class CompressedIfFaster(Stillframe):
    """It times a warm snapshot without compression before it tries one with."""

    name = 'stillframe, compress="auto"'

    def settings(self) -> dict[str, Any]:
        return {"compress": "auto"}


class WithSpare(Stillframe):
    """Holds as much of the state as fits in the GPU memory that training leaves."""

    name = "stillframe, with spare_bytes"

    def settings(self) -> dict[str, Any]:
        free_bytes = torch.cuda.mem_get_info()[0] if self.workload.gpu else 0
        return {
            "spare_bytes": max(0, min(free_bytes - LEFT_FREE_BYTES, self.workload.size_bytes()))
        }


class ThroughServer(Stillframe):
    name = "stillframe, through a loopback server"

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        directory.mkdir()
        self.server = Server(directory)

    def location(self) -> str:
        return self.server.location
