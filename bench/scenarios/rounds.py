"""What the ranks' rounds cost as the ranks grow: sockets, requests, and hops one after another.

Real ranks run on a loopback interface of their own, and every packet on it is watched. A message's
hop is one more than the highest that its sender had received, so the highest of all is the longest
chain. Nothing is timed, and nothing is taken from the design.
"""

import ctypes
import multiprocessing
import os
import socket
import struct
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch._dynamo  # or each rank would import it
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import stillframe
from bench.harness.links import enter_own_network
from bench.harness.progress import note
from stillframe._arrays.torch.team import Team

RANKS = (8, 16, 32, 64)
COLUMNS = {
    "sockets": "Most sockets of a rank",
    "requests": "Rank 0's requests to meet",
    "step": "Hops of a `step()`",
    "small": "Of a round of 96 bytes",
    "large": "Of a round of 1 MiB",
}
VALUES = {"small": 12, "large": 2**17}
LIMIT_SECONDS, QUIET_SECONDS = 300, 2
ETH_P_IP, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 0x800, 33, 263, 6
FORK = multiprocessing.get_context("fork")

Connection = tuple[int, int]  # the ports, from and to


def _requests_to_meet() -> int:
    """Those to torch's store. One that repeats, as a poll does, counts once."""
    made: set[str] = set()

    def counted(name: str, request: Callable[..., Any]) -> Callable[..., Any]:
        return lambda store, *given: made.add(f"{name} {given}") or request(store, *given)

    for name in ("set", "get", "add", "check", "compare_set"):
        setattr(dist.Store, name, counted(name, getattr(dist.Store, name)))
    Team(LIMIT_SECONDS).close()
    return len(made)


def _run_round(team: Any, count: int) -> None:
    values, problem = (ctypes.c_int64 * count)(), ctypes.create_string_buffer(1000)
    values[team.rank % count] = values[-1] = team.rank
    for half in (team.start_max, team.finish_max):
        if not half(None, values, count, problem, len(problem) - 1):
            raise RuntimeError(problem.value.decode())
    if values[-1] != team.ranks - 1:
        raise RuntimeError(f"a round gave {values[-1]}")


def _rank(rank: int, ranks: int, directory: str, orders: Any) -> None:
    """The job's own backend has no sockets, and neither has its store."""
    store = dist.FileStore(f"{directory}/store", ranks)
    dist.init_process_group("fake", store=store, rank=rank, world_size=ranks)
    requests = _requests_to_meet()
    ckpt = stillframe.Checkpointer(f"{directory}/run", {"w": torch.zeros(9)}, every=1000)
    orders.send(requests)
    while order := orders.recv():
        if order in VALUES:
            _run_round(ckpt._ranks._team.native, VALUES[order])
        else:
            ckpt.step(order)
        orders.send(None)


def _longest_chain(tap: socket.socket, senders: dict[Connection, int], quiet_seconds: float) -> int:
    hops = Counter[int]()
    tap.settimeout(quiet_seconds)
    with suppress(TimeoutError, BlockingIOError):
        while packet := tap.recv(128):
            start = 4 * (packet[0] & 15)
            source, target = struct.unpack_from("!HH", packet, start)
            payload = int.from_bytes(packet[2:4], "big") - start - 4 * (packet[start + 12] >> 4)
            if payload > 0:
                sender, receiver = senders[source, target], senders[target, source]
                hops[receiver] = max(hops[receiver], hops[sender] + 1)
    if struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))[1]:
        raise RuntimeError("some packets were missed")
    return max(hops.values(), default=0)


def _observe(pids: list[int], pipes: list[Any], steps: bool) -> dict[str, int]:
    def answers() -> list[Any]:
        if not all(pipe.poll(LIMIT_SECONDS) for pipe in pipes):
            raise RuntimeError("a rank did not answer")
        return [pipe.recv() for pipe in pipes]

    def hops_of(order: str | int, quiet_seconds: float) -> int:
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
            tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**30 - 1)
            tap.bind(("lo", ETH_P_IP))
            for pipe in pipes:
                pipe.send(order)
            answers()
            return _longest_chain(tap, senders, quiet_seconds)

    found = {"requests": answers()[0]}
    sockets = {pid: psutil.Process(pid).net_connections("tcp") for pid in pids}
    senders = {(s.laddr.port, s.raddr.port): pid for pid in pids for s in sockets[pid] if s.raddr}
    found["sockets"] = max(map(len, sockets.values()))
    found |= {name: hops_of(name, 0) for name in VALUES}
    if steps:
        # A step's round goes on after the call. The first step has others, to claim the run.
        found["step"] = [hops_of(step, QUIET_SECONDS) for step in (1, 2)][-1]
    return found


def count_rounds(directory: Path, ranks: int, *, steps: bool = True) -> dict[str, int]:
    """Only after enter_own_network()."""
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        try:
            for rank in range(ranks):
                ours, theirs = FORK.Pipe()
                process = FORK.Process(target=_rank, args=(rank, ranks, folder, theirs))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _observe([process.pid for process in processes], pipes, steps)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def measure_rounds(directory: Path, rounds: int) -> dict[str, dict[str, int]]:
    """Counts do not vary, so each is taken once."""
    enter_own_network()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    found = {}
    for ranks in RANKS:
        found[str(ranks)] = count_rounds(directory, ranks)
        note(f"{ranks} ranks: {found[str(ranks)]}")
    return found


def print_rounds(found: dict[str, dict[str, int]]) -> None:
    print(f"\n| Ranks | {' | '.join(COLUMNS.values())} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for ranks, counts in found.items():
        print("|", " | ".join((ranks, *(str(counts[name]) for name in COLUMNS))), "|")
