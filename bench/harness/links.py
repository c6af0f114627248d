"""Links of a set rate: between network namespaces, or on the loopback of one. They need root."""

import contextlib
import ctypes
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.harness.cleanup import undone_by

# As many as a stillframe client opens.
STREAMS, PIECE_BYTES = 8, 2**20
CLONE_NEWNET = 0x40000000


def run(*words: str | Path) -> str:
    return subprocess.check_output(words, text=True)


@contextlib.contextmanager
def namespace(name: str) -> Iterator[str]:
    name = f"stillframe-{os.getpid()}-{name}"
    run("ip", "netns", "add", name)
    with undone_by("ip", "netns", "delete", name):
        yield name


def set_rate(sender: str, number: int, rate: str) -> None:
    limit = ["tbf", "rate", rate, "burst", "256k", "latency", "50ms"]
    run("tc", "-n", sender, "qdisc", "replace", "dev", f"link{number}", "root", *limit)


def link(client: str, server: str, number: int, rate: str) -> str:
    """Returns the server's address."""
    name = f"link{number}"
    run("ip", "-n", client, "link", "add", name, "type", "veth", "peer", name, "netns", server)
    for end, inside in enumerate((client, server), 1):
        run("ip", "-n", inside, "address", "add", f"10.0.{number}.{end}/24", "dev", name)
        run("ip", "-n", inside, "link", "set", name, "up")
        set_rate(inside, number, rate)
    return f"10.0.{number}.2"


def enter_own_network() -> None:
    """This thread, and all that it starts from now on, get a loopback interface of their own."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    run("ip", "link", "set", "lo", "up")


@contextlib.contextmanager
def loopback_at(gbits: int | None) -> Iterator[None]:
    """Only after enter_own_network(). None leaves it as fast as it is."""
    limit = ["tbf", "rate", f"{gbits}gbit", "burst", "4m", "latency", "50ms"]
    if gbits:
        run("tc", "qdisc", "add", "dev", "lo", "root", *limit)
    yield
    if gbits:
        run("tc", "qdisc", "delete", "dev", "lo", "root")


def loopback_seconds(size_bytes: int) -> float:
    """Bare TCP, from one small buffer to another, with no encryption and no checks."""
    pieces = -(-size_bytes // (STREAMS * PIECE_BYTES))

    def move(end: socket.socket, sending: bool) -> None:
        buffer = bytearray(PIECE_BYTES)
        with end:
            for _ in range(pieces):
                if sending:
                    end.sendall(buffer)
                elif end.recv_into(buffer, 0, socket.MSG_WAITALL) != PIECE_BYTES:
                    raise OSError("the connection was closed")

    with socket.create_server(("127.0.0.1", 0)) as door, ThreadPoolExecutor(2 * STREAMS) as pool:
        ends = [socket.create_connection(door.getsockname()) for _ in range(STREAMS)]
        ends += [door.accept()[0] for _ in range(STREAMS)]
        since = time.perf_counter()
        list(pool.map(move, ends, [True] * STREAMS + [False] * STREAMS))
        return time.perf_counter() - since
