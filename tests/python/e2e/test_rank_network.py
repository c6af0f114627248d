"""The ranks' own group, between machines whose hostnames resolve to loopback."""

import os
import subprocess

import pytest
from helpers import python_command
from namespaces import network_of

# The job's own backend stands for NCCL, which finds its way by itself. A file has no address.
RANK = """
    import os, sys, torch, torch.distributed as dist, stillframe
    from torch.testing._internal.distributed import fake_pg

    store, rank = dist.FileStore("store", 2), sys.argv[1]
    dist.init_process_group("fake", store=store, rank=int(rank), world_size=2)
    store.set(rank, "")
    store.wait(["0", "1"])
    state = {"x": torch.ones(1)}
    try:
        with stillframe.Checkpointer("run", state, timeout_seconds=sys.argv[2]) as ckpt:
            ckpt.save(1)
        print("saved", flush=True)
    except stillframe.RanksError as error:
        print(error, flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("connected", [True, False])
def test_ranks_find_each_other_or_are_told_the_remedy(tmp_path, connected):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("GLOO_SOCKET_IFNAME", "MASTER_ADDR")
    }
    with network_of(2) as (switch, hosts):
        if not connected:
            switch.ip("link set port1 nomaster")
        ranks = [
            subprocess.Popen(
                [*host.prefix, *python_command(RANK, n, 60 if connected else 4)],
                cwd=tmp_path,
                env=environment,
                stdout=subprocess.PIPE,
                text=True,
            )
            for n, host in enumerate(hosts)
        ]
        for rank in ranks:
            assert ("saved" if connected else "Set GLOO_SOCKET_IFNAME") in rank.communicate(
                timeout=200
            )[0]
