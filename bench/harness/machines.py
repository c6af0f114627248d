"""Two supervisors on this host, which stand for two machines."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from bench.harness.server import COMMAND

# With these, NCCL takes two ranks on one GPU for two hosts, and connects them by TCP.
ONE_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def start_machine(
    node: int, port: int, flags: list[str], job: list[str | Path]
) -> subprocess.Popen:
    where = [
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        f"--node-rank={node}",
    ]
    return subprocess.Popen(
        [
            *COMMAND,
            "run",
            *flags,
            "--",
            sys.executable,
            "-m",
            "torch.distributed.run",
            *where,
            *job,
        ],
        env=os.environ | ONE_GPU | {"NCCL_HOSTID": f"rank-{node}"},
    )
