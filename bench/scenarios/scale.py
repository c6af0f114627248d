"""How the costs grow: with the ranks, against four servers, and with one rank's state."""

import os
import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import stillframe
from bench.harness.drivers import build_driver
from bench.harness.progress import note
from bench.harness.server import Server
from bench.harness.tables import cell

# Not through Python, whose start would be most of the time.
PROGRAM = Path(stillframe.__file__).with_name("stillframe")
SERVERS, POOL = 4, "128M"
SECONDS = ("save", "prune", "open", "choose", "restore", "ls")
Samples = dict[str, list[float]]


class Job(NamedTuple):
    ranks: int = 1
    tensors: int = 1744
    tensor_bytes: int = 1024
    snapshots: int = 5
    keep: int = 2
    delay_us: int = 0  # added to each request to a server


OF_RANKS = {f"{ranks:,} ranks": Job(ranks, 8, 8192) for ranks in (64, 256, 1024)}
OF_RANKS["1,024 ranks, 1 ms away"] = Job(1024, 8, 8192, delay_us=1000)
OF_ONE = {
    **{f"{count:,} tensors": Job(tensors=count) for count in (1744, 17440, 174400)},
    **{f"{count:,} snapshots": Job(snapshots=count + 3, keep=count) for count in (10, 100, 1000)},
    **{f"{gb} GB": Job(tensor_bytes=int(gb * 1e9 / 1744)) for gb in (0.4, 4)},
}


def _run(driver: Path, location: str, job: Job, samples: Samples) -> None:
    environment = os.environ | {"STILLFRAME_TRANSPORT": "tcp"}
    command = [driver, location, *map(str, job)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{job} failed: {result.stderr[-2000:]}")
    found = defaultdict(list)
    for what, value in map(str.split, result.stdout.splitlines()):
        found[what].append(float(value))
    # Only once `keep` is reached does each save have the full store, and one snapshot to prune.
    for what, values in found.items():
        samples[what] += values[job.keep - job.snapshots :]
    start = time.perf_counter()
    listing = subprocess.check_output([PROGRAM, "ls", location], env=environment)
    samples["ls"].append(time.perf_counter() - start)
    if listing.count(b" ok") != job.keep:
        raise RuntimeError(f"{job} left other snapshots than it should: {listing.decode()}")


def _run_on_servers(driver: Path, directory: Path, job: Job, samples: Samples) -> None:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(closing(Server(directory / str(number), "--pool", POOL)))
            for number in range(SERVERS)
        ]
        _run(driver, f"sf://{','.join(server.address for server in servers)}/run", job, samples)
        samples["server_memory"].append(max(server.peak_bytes() for server in servers))


def measure_scale(directory: Path, rounds: int) -> dict[str, Samples]:
    driver, store = build_driver("scale_driver", directory), directory / "store"
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    for name, job in [*OF_RANKS.items(), *OF_ONE.items()] * rounds:
        if job.ranks > 1:
            _run_on_servers(driver, store, job, results[name])
        else:
            _run(driver, str(store), job, results[name])
        shutil.rmtree(store)
        note(f"measured {name}")
    return results


def print_scale(results: dict[str, Samples]) -> None:
    print(f"\n| ms | {' | '.join(SECONDS)} | A rank, MB | A server, MB |\n{'|---' * 9}|")
    for name, found in results.items():
        times = [cell(found[what], 1000, 1) for what in SECONDS]
        sizes = [cell(found.get(what, []), 1e-6, 0) for what in ("memory", "server_memory")]
        print("|", " | ".join((name, *times, *sizes)), "|")
