"""Saving to a MinIO and restoring from it, beside AWS's own clients and DCP."""

import contextlib
import itertools
import math
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

import stillframe
from bench.harness.object_store import BUCKET, minio, slowed
from bench.harness.progress import note
from bench.savers.buckets import WAYS

GIB, TENSOR_ITEMS = 2**30, 2**23
STATE_GIB, DELAY_SECONDS, CONNECTION_RATE = 2, 0.03, 50e6
RELAYED = ("stillframe", "boto3, 32 threads", "CRT")
STAGING_BYTES = 256 * 2**20


def _make_state(flat: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each tensor has a storage of its own, so that no saver takes them for one."""
    pieces = flat.numpy().reshape(-1, TENSOR_ITEMS)
    return {f"layer{n}": torch.from_numpy(piece) for n, piece in enumerate(pieces)}


def _take_turn(name: str, port: int, number: int) -> tuple[float, float]:
    """In a process of its own. The first save and restore warm the way up, and do not count."""
    warnings.simplefilter("ignore")
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
    flat = torch.rand(STATE_GIB * GIB // 4)
    way = WAYS[name](f"{port}-{number}", _make_state(flat), flat)
    for step in (1, 2):
        flat += 1
        sample = flat[::4099].clone()
        way.prepare()
        saved = _timed(lambda: way.save(step))  # noqa: B023
        way.settle()
        flat.zero_()
        restored = _timed(lambda: way.restore(step))  # noqa: B023
        assert torch.equal(flat[::4099], sample), f"{name} restored other bytes"
    return saved, restored


def _timed(work: Callable[[], None]) -> float:
    time.sleep(1.5)  # for the server to clear away what was deleted
    os.sync()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _peak_of(work: Callable[[], Any]) -> int:
    process, done, peak = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    work()
    done.set()
    watcher.join()
    return peak


def _measure_memory(port: int, size_gib: int, compress: bool) -> dict[str, int]:
    """The tensors map one file of 1 GiB many times, so that the state need not fit in memory."""
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
    file = os.memfd_create("state")
    os.ftruncate(file, GIB)
    state = {
        f"layer{n}": torch.from_file(f"/proc/self/fd/{file}", shared=True, size=GIB // 4)
        for n in range(size_gib)
    }
    state["layer0"].normal_()
    for tensor in state.values():
        tensor.sum()
    before = psutil.Process().memory_info().rss
    url = f"s3://{BUCKET}/memory"
    with stillframe.Checkpointer(
        url, state, staging_bytes=STAGING_BYTES, compress=compress
    ) as checkpointer:
        saving = _peak_of(lambda: checkpointer.save(1).wait())
        restoring = _peak_of(checkpointer.restore)
        base = before + checkpointer.stats()["staging_bytes"]
    return {"save": saving - base, "restore": restoring - base}


def _apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """Runs it in a new process, and then empties the bucket."""
    import botocore.session

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        found = pool.submit(work, *arguments).result()
    client = botocore.session.Session().create_client("s3")
    for entry in client.list_objects_v2(Bucket=BUCKET).get("Contents", []):
        client.delete_object(Bucket=BUCKET, Key=entry["Key"])
    return found


def _measure_memories(port: int) -> dict[str, dict[str, int]]:
    return {
        f"{size} GiB{', compressed' * compress}": _apart(_measure_memory, port, size, compress)
        for compress in (False, True)
        for size in (STATE_GIB, 10 * STATE_GIB)
    }


def measure_bucket(directory: Path, rounds: int) -> dict[str, Any]:
    times: dict[str, dict[str, dict[str, list[float]]]] = {}
    missing = set(WAYS)
    with (
        minio(directory) as port,
        slowed(port, 0, math.inf) as relay_port,
        slowed(port, DELAY_SECONDS, CONNECTION_RATE) as slow_port,
    ):
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        # The relay's own work slows the server, so it is also measured with no limits.
        routes = {
            "directly": port,
            "through a relay with no limits": relay_port,
            "with 30 ms and 50 MB/s a connection": slow_port,
        }
        for number, route, name in itertools.product(range(rounds), routes, WAYS):
            if routes[route] != port and name not in RELAYED:
                continue
            with contextlib.suppress(ModuleNotFoundError):
                seconds = _apart(_take_turn, name, routes[route], number)
                found = times.setdefault(route, {}).setdefault(name, {"save": [], "restore": []})
                found["save"].append(seconds[0])
                found["restore"].append(seconds[1])
                missing.discard(name)
                note(f"{name} {route}: {seconds[0]:.2f} s and {seconds[1]:.2f} s")
        memory = _measure_memories(port)
    return {"times": times, "memory": memory, "missing": sorted(missing)}
