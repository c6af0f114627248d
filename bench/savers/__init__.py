"""stillframe and its peers, behind one interface. Each library has a module of its own."""

import importlib
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.harness.workload import Workload

WRITERS = 8


class Saver:
    """By default a save blocks until it is durable."""

    name: str
    warm_up_saves = 0
    restores = True
    sets_interval = False
    reading_seconds: float | None = None  # of the last restore, from the store into the tensors

    def __init__(self, workload: Workload, directory: Path) -> None:
        self.workload = workload
        self.directory = directory  # a peer's snapshot, which save() makes
        self.durable_seconds: float | None = None

    def save(self) -> None:
        start = time.perf_counter()
        self.directory.mkdir()
        self.write()
        sync_files(self.directory)
        self.durable_seconds = time.perf_counter() - start

    def write(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def before_update(self) -> None:
        """Runs just before each optimizer step."""

    def is_durable(self) -> bool:
        return True

    def clear(self) -> None:
        """Before a save, outside the timing."""
        if self.directory.exists():
            shutil.rmtree(self.directory)

    def stop(self) -> None:
        """Before a restore, outside the timing."""


class Background(Saver):
    """A save goes on beside training, and a thread notes when it is durable."""

    syncs = True  # or else that thread does
    waiter: threading.Thread | None = None

    def start(self) -> Callable[[], object]:
        """Returns what waits for the end of the save, and raises if it failed."""
        raise NotImplementedError

    def save(self) -> None:
        start, self.durable_seconds = time.perf_counter(), None
        wait = self.start()

        def finish() -> None:
            try:
                wait()
                if not self.syncs:
                    sync_files(self.directory)
                self.durable_seconds = time.perf_counter() - start
            except BaseException as error:  # DCP's are no Exception
                self.failure = error

        self.waiter = threading.Thread(target=finish, daemon=True)
        self.waiter.start()

    def is_durable(self) -> bool:
        if self.waiter and not self.waiter.is_alive():
            self.waiter = None
            if self.durable_seconds is None:
                raise self.failure
        return not self.waiter


def find(name: str) -> type[Saver]:
    """By MODULE.CLASS."""
    module, kind = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)


def sync_files(directory: Path) -> None:
    def sync(path: Path) -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(sync, filter(Path.is_file, directory.rglob("*"))))


def join_group_of_one(backend: str = "gloo") -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group(backend, rank=0, world_size=1)
