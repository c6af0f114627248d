"""Network namespaces, joined by links of a set rate. They need root."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.harness.cleanup import undone_by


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
