"""How the costs grow: with the ranks, against four servers, and with one rank's state."""

import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import stillframe
from bench.harness.drivers import build_driver
from bench.harness.progress import note
from bench.harness.server import Server
from bench.harness.tables import cell

# Not through Python, whose start would be most of the time.
PROGRAM = Path(stillframe.__file__).with_name("stillframe")
SERVERS, POOL = 4, "128M"
ENVIRONMENT = os.environ | {"STILLFRAME_TRANSPORT": "tcp"}
SECONDS = ("save", "prune", "open", "choose", "restore", "ls")
# For rank 0 alone: the ranks, the snapshots, and the microseconds added to each request.
OF_RANK_0, RANK_0 = (1024, 2, 1000), "Rank 0 of 1,024, with 1 ms added to each request"
Samples = dict[str, list[float]]


class Job(NamedTuple):
    ranks: int = 1
    tensors: int = 1744
    tensor_bytes: int = 1024
    snapshots: int = 5
    keep: int = 2


OF_RANKS = {f"{ranks:,} ranks": Job(ranks, 8, 8192) for ranks in (64, 256, 1024)}
# 126 saves hold a whole number of the sweeps that a large run makes only now and then.
OF_ONE = {
    **{f"{count:,} tensors": Job(tensors=count) for count in (1744, 17440, 174400)},
    **{f"{count:,} snapshots": Job(snapshots=count + 126, keep=count) for count in (10, 100, 1000)},
    **{f"{gb} GB": Job(tensor_bytes=int(gb * 1e9 / 1744)) for gb in (0.4, 4)},
}


def _drive(*command: object) -> Samples:
    result = subprocess.run(
        list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{command} failed: {result.stderr[-2000:]}")
    found = defaultdict(list)
    for what, value in map(str.split, result.stdout.splitlines()):
        found[what].append(float(value))
    return found


def _run(driver: Path, location: str, job: Job, samples: Samples) -> None:
    found = _drive(driver, location, *job)
    # Only once `keep` is reached does each save have the full store, and one snapshot to prune.
    for what, values in found.items():
        samples[what] += values[job.keep - job.snapshots :]
    start = time.perf_counter()
    listing = subprocess.check_output([PROGRAM, "ls", location], env=ENVIRONMENT)
    samples["ls"].append(time.perf_counter() - start)
    if listing.count(b" ok") != job.keep:
        raise RuntimeError(f"{job} left other snapshots than it should: {listing.decode()}")


@contextmanager
def _servers(directory: Path, samples: Samples) -> Iterator[str]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(closing(Server(directory / str(number), "--pool", POOL)))
            for number in range(SERVERS)
        ]
        yield f"sf://{','.join(server.address for server in servers)}/run"
        samples["server_memory"].append(max(server.peak_bytes() for server in servers))


def measure_scale(directory: Path, rounds: int) -> dict[str, Samples]:
    driver, store = build_driver("scale_driver", directory), directory / "store"
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    for name, job in [*OF_RANKS.items(), *OF_ONE.items()] * rounds:
        if job.ranks > 1:
            with _servers(store, results[name]) as location:
                _run(driver, location, job, results[name])
        else:
            _run(driver, str(store), job, results[name])
        shutil.rmtree(store)
        note(f"measured {name}")
    driver = build_driver("commit_driver", directory)
    for _ in range(rounds):
        with _servers(store, results[RANK_0]) as location:
            # The first snapshot has none before it to prune.
            for what, values in _drive(driver, location, *OF_RANK_0).items():
                results[RANK_0][what] += values[1:]
        shutil.rmtree(store)
        note(f"measured {RANK_0}")
    return results


def print_scale(results: dict[str, Samples]) -> None:
    print(f"\n| ms | {' | '.join(SECONDS)} | A rank, MB | A server, MB |\n{'|---' * 9}|")
    for name, found in results.items():
        if name == RANK_0:
            continue
        # A median would leave the sweeps out.
        average = mean if name.endswith("snapshots") else median
        times = [cell(found[what], 1000, 1, average) for what in SECONDS]
        sizes = [cell(found.get(what, []), 1e-6, 0) for what in ("memory", "server_memory")]
        print("|", " | ".join((name, *times, *sizes)), "|")
    commit, prune = (cell(results[RANK_0][what], 1, 2) for what in ("commit", "prune"))
    print(f"\n| | Commit, s | Prune, s |\n|---|---|---|\n| {RANK_0} | {commit} | {prune} |")
