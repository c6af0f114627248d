"""A raw drive beside fio, and a mirror's rate as its members grow in number. Both need root."""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy

import stillframe
from bench.harness.cleanup import undone_by
from bench.harness.links import link, namespace, run
from bench.harness.progress import note
from bench.harness.server import COMMAND, Server, make_keys

Rates = tuple[float, float]  # bytes written and read in a second

RAW_MIB = 4096
FIO_SETTINGS = ((4, "1M"), (16, "1M"), (12, "8M"), (64, "256K"))  # depth, request size
LINK_RATE = "400mbit"
STATE_MIB = 384
MIRRORS = {"1 server": (1, 1), "4 servers": (4, 1), "4 servers, 2 copies": (4, 2)}


def _fio(device: str, setting: tuple[int, str]) -> Rates:
    def rate(way: str) -> float:
        job = [f"--filename={device}", f"--rw={way}", f"--size={RAW_MIB}M", "--end_fsync=1"]
        how = ["--ioengine=io_uring", "--direct=1", f"--iodepth={setting[0]}", f"--bs={setting[1]}"]
        # Huge pages, as stillframe's buffers are.
        fio = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "fio", "--name=bench"]
        report = json.loads(run(*fio, "--output-format=json", *job, *how))
        return report["jobs"][0][way]["bw_bytes"]

    run("blkdiscard", "--force", device)
    return rate("write"), rate("read")


def _raw_volume(device: str) -> Rates:
    run("blkdiscard", "--force", device)
    run(*COMMAND, "format", device)
    (row,) = json.loads(run(*COMMAND, "bench", "--json", "--size", f"{RAW_MIB}M", device))
    return row["save_bytes_per_second"], row["restore_bytes_per_second"]


def measure_raw(directory: Path, rounds: int) -> dict[str, list[Rates]]:
    """They take turns on one loop device, which is discarded before each."""
    image = directory / "image"
    with image.open("wb") as file:
        file.truncate((RAW_MIB + 256) * 2**20)
    device = run("losetup", "--find", "--show", "--direct-io=on", image).strip()
    results: dict[str, list[Rates]] = {}
    with undone_by("losetup", "--detach", device):
        for _ in range(rounds):
            results.setdefault("stillframe, raw", []).append(_raw_volume(device))
            for setting in FIO_SETTINGS:
                name = f"fio, {setting[0]} x {setting[1]}"
                results.setdefault(name, []).append(_fio(device, setting))
            note("measured a round on the block device")
    image.unlink()
    return results


def _raw_image(path: Path) -> Path:
    with path.open("wb") as file:
        file.truncate((STATE_MIB + 64) * 2**20)
    run(*COMMAND, "format", path)
    return path


def measure_members(directory: Path, rounds: int) -> dict[str, list[Rates]]:
    """Real snapshots, to servers that are each behind a link of the same rate."""
    keys = make_keys(directory)
    memory = tempfile.mkdtemp(dir="/dev/shm")
    with undone_by("rm", "-r", memory):
        drives = {
            "own drives in memory": [_raw_image(Path(memory, str(n))) for n in range(4)],
            "one disk for all": [directory / f"member{n}" for n in range(4)],
        }
        return {
            f"{name}; {kind}": rates
            for kind in drives
            for name, rates in _measure_servers(drives[kind], keys, rounds).items()
        }


def _measure_servers(drives: list[Path], keys: Path, rounds: int) -> dict[str, list[Rates]]:
    results: dict[str, list[Rates]] = {}
    with contextlib.ExitStack() as stack:
        client, addresses = stack.enter_context(namespace("client")), []
        for number, drive in enumerate(drives):
            inside = stack.enter_context(namespace(str(number)))
            server = Server(
                drive,
                *("--keys", keys, "--host", inside, "--pool", "128M"),
                host=link(client, inside, number, LINK_RATE),
                prefix=("ip", "netns", "exec", inside),
            )
            stack.callback(server.close)
            addresses.append(server.address)
        as_client = ["ip", "netns", "exec", client, "env", f"STILLFRAME_KEY_FILE={keys}"]
        for turn, (name, (count, copies)) in enumerate([*MIRRORS.items()] * rounds):
            location = f"sf://{','.join(addresses[:count])}/{turn}"
            script = [sys.executable, "-m", __name__, location, str(copies)]
            rates = run(*as_client, "STILLFRAME_TRANSPORT=tcp", *script)
            results.setdefault(name, []).append(tuple(json.loads(rates)))
            run(*as_client, "STILLFRAME_TRANSPORT=tcp", *COMMAND, "prune", "--all", location)
            note(f"measured {name}")
    return results


def measure_drives(directory: Path, rounds: int) -> dict[str, dict[str, list[Rates]]]:
    return {
        "One block device": measure_raw(directory, rounds),
        "Servers on links of 50 MB/s": measure_members(directory, min(rounds, 3)),
    }


def _save_and_restore(location: str, copies: int) -> Rates:
    weights = numpy.random.default_rng(0).integers(0, 2**63, STATE_MIB * 2**17)
    expected = weights.copy()
    with stillframe.Checkpointer(location, {"weights": weights}, copies=copies) as ckpt:
        start = time.perf_counter()
        ckpt.save(1).wait()
        save_seconds = time.perf_counter() - start
        ckpt.wait()
        weights.fill(0)
        start = time.perf_counter()
        ckpt.restore()
        restore_seconds = time.perf_counter() - start
    if not numpy.array_equal(weights, expected):
        raise RuntimeError("other values came back than were saved")
    return weights.nbytes / save_seconds, weights.nbytes / restore_seconds


if __name__ == "__main__":
    print(json.dumps(_save_and_restore(sys.argv[1], int(sys.argv[2]))))
