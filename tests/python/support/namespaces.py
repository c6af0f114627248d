"""Network namespaces on one switch, each with a hostname that resolves to loopback."""

import subprocess
from contextlib import contextmanager

import pytest
from helpers import run


def can_make_networks():
    probe = ["unshare", "--net", "ip", "link", "add", "probe", "type", "bridge"]
    return subprocess.run(probe, capture_output=True).returncode == 0


class Namespace:
    def __init__(self):
        script = "hostname localhost; ip link set lo up; echo; exec cat"
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.holder.stdout.readline()
        self.prefix = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts"]

    def ip(self, *commands):
        run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands))


@contextmanager
def network_of(count):
    """The switch, whose portN leads to 192.0.2.N+1, and the hosts."""
    if not can_make_networks():
        pytest.skip("making network namespaces needs root")
    switch, hosts = Namespace(), [Namespace() for _ in range(count)]
    switch.ip("link add switch up type bridge")
    for n, host in enumerate(hosts):
        switch.ip(
            f"link add port{n} up master switch type veth peer name eth netns {host.holder.pid}"
        )
        host.ip(f"address add 192.0.2.{n + 1}/24 dev eth", "link set eth up")
    try:
        yield switch, hosts
    finally:
        for namespace in (switch, *hosts):
            namespace.holder.communicate()
