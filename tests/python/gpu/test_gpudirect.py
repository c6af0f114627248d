"""GPUDirect as far as it goes with no NIC: a stand-in module takes the bytes out of the spare."""

import json
import os
import shlex

import pytest
from helpers import run, run_python, stillframe_command
from settings import ROOT

JOB = """
import ctypes, json, os, sys
import stillframe
from helpers import Job, assert_same, copy_of

url, spare_bytes, refusals = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
nic = (ctypes.c_long * 4).in_dll(ctypes.CDLL(os.environ["STILLFRAME_RDMA_MODULE"]), "loopback_nic")
nic[0], nic[1] = refusals > 0, refusals > 1
job, clones = Job(width=2048, device="cuda", fused=True), {}
with stillframe.Checkpointer(url, job.state, every=1, spare_bytes=spare_bytes) as ckpt:
    for step in (1, 2, 3):
        clones[step] = copy_of(job.train().state)
        ckpt.step(step)
    job.train()
    assert ckpt.restore() == 3
assert_same(copy_of(job.state), clones[3])
for step in clones:
    assert_same(stillframe.load(url, step), clones[step])
print(json.dumps(ckpt.stats() | {"dma_bufs": nic[3]}))
"""

MOSTLY_FROZEN_JOB = """
import json, sys
import stillframe, torch
from helpers import assert_same, copy_of

url, sizes = sys.argv[1], [1_300_001, 7, 300_001, 1100, 3, 2_000_003, 5000, 70_001, 1, 400_000]
state, clones = {f"t{i}": torch.randn(size, device="cuda") for i, size in enumerate(sizes)}, {}
with stillframe.Checkpointer(url, state, keep=None, spare_bytes=int(sys.argv[2])) as ckpt:
    for step in range(1, 6):
        for name in ("t1", "t2", "t4", "t7"):
            state[name] += 1
        clones[step] = copy_of(state)
        ckpt.save(step).wait()
for step in clones:
    assert_same(stillframe.load(url, step), clones[step])
print(json.dumps(ckpt.stats()))
"""


@pytest.fixture
def server(serve, tmp_path, monkeypatch):
    module = tmp_path / "nic.so"
    build = shlex.split("cc -shared -fPIC -D_GNU_SOURCE -Iinclude -Isrc tests/rigs/loopback_nic.c")
    run([*build, "-o", module], cwd=ROOT)
    monkeypatch.setenv("STILLFRAME_RDMA_MODULE", str(module))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/python/support"), prepend=os.pathsep)
    return serve("--rdma", "127.0.0.1")


@pytest.mark.parametrize(
    ("spare_mib", "refusals", "route"),
    [
        (256, 0, "GPUDirect by dma-buf"),
        (48, 0, "GPUDirect by dma-buf"),
        (256, 1, "GPUDirect by nvidia-peermem"),
        (256, 2, "GPUDirect is refused"),
    ],
)
def test_each_route_saves_and_restores_the_same_bits(server, spare_mib, refusals, route):
    stats = json.loads(run_python(JOB, server.url(), spare_mib * 2**20, refusals).stdout)
    assert route in stats["route"] and stats["committed"] == 3
    assert (stats["dma_bufs"] > 0) == (refusals == 0)
    assert server.metric("bytes_total", 'transport="tcp"') == 0
    stillframe_command("verify", server.url())


def test_changed_chunks_leave_the_spare_and_their_neighbours_are_reused(server):
    stats = json.loads(run_python(MOSTLY_FROZEN_JOB, server.url(), 64 * 2**20).stdout)
    assert "GPUDirect by dma-buf" in stats["route"] and stats["unchanged_bytes"] > 25e6
    stillframe_command("verify", server.url())


def test_the_commands_see_the_gpu(server):
    bench = stillframe_command("bench", "--gpu", "0", "--size", "100M", server.url())
    assert "GPUDirect by dma-buf" in bench.stdout
    rows = json.loads(stillframe_command("doctor", "--json", server.url()).stdout)
    verdicts = {row["check"]: row["verdict"] for row in rows}
    assert [verdicts[check] for check in ("gpu", "driver", "gpudirect", "route")] == ["ok"] * 4
