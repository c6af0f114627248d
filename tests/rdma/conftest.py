"""These run inside tests/rigs/rdma-vm: see `make test-rdma`."""

import os
import subprocess
from pathlib import Path

import pytest
from serving import ALICE, Server

BUILD = Path(__file__).parents[2] / "build/plain"


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def packets(nic):
    with open(f"/sys/class/infiniband/{nic}/ports/1/hw_counters/rcvd_pkts") as counter:
        return int(counter.read())


def pytest_sessionstart():
    if not Path("/sys/class/infiniband/rxe1").exists() or not Path("/run/kernel").exists():
        pytest.exit("these tests format a drive and break links: run `make test-rdma`", 2)
    shell("modprobe -a ext4 sch_netem; mkfs.ext4 -q /dev/nvme0n1; mkdir /tmp/nvme")
    shell("mount /dev/nvme0n1 /tmp/nvme")
    os.environ["STILLFRAME_KEY"] = ALICE
    os.environ["STILLFRAME_RDMA_MODULE"] = str(BUILD / "libstillframe-rdma.so")


@pytest.fixture
def serve():
    servers = []

    def start(*options, host="192.0.2.2", **others):
        options = ("--pool", "64M", *options)
        command = BUILD / "stillframe"
        servers.append(Server(command, "/tmp/nvme", *options, host=host, keys=[ALICE], **others))
        return servers[-1]

    yield start
    shell("for link in veth0 veth1; do tc qdisc del dev $link root 2>/dev/null || true; done")
    for server in servers:
        print(server.log())
        server.assert_nothing_is_held()
        server.stop()
    shell("rm -rf /tmp/nvme/*")
