"""Ranks, the memory tier and divergence, on a real GPU."""

import os
import random
import sys
from pathlib import Path

import pytest
import torch
from helpers import Job, assert_same, copy_of, python_command, run, stillframe_command

import stillframe

ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1] / "support"), *sys.path]),
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_kernel_counts_each_non_finite_value(location, dtype):
    rng = random.Random(0)
    sizes = [1, 30, 61, 255, 256, 257, 1023, 1024, 1025, 5000, 2**20 + 3]
    memory = [torch.randn(size + 3, device="cuda").to(dtype) for size in sizes for _ in range(4)]
    state = [torch.nn.Parameter(m[n % 4 :], requires_grad=False) for n, m in enumerate(memory)]
    with stillframe.Checkpointer(location, {"w": state}, keep=None) as ckpt:
        ckpt.save(0)
        for step, places in enumerate((lambda n: [n - 1], lambda n: [0, rng.randrange(n)]), 1):
            for parameter in state:
                values = torch.randn(len(parameter))
                values[places(len(values))] = rng.choice([torch.nan, -torch.inf])
                parameter.data.copy_(values.to(dtype))
            count = sum(int((~p.float().isfinite()).sum()) for p in state)
            ckpt.save(step).wait()
            assert stillframe.snapshots(location)[-1].problem.startswith(f"{count} non-finite")
    assert stillframe.snapshots(location)[0].status == "ok"


def test_a_run_that_diverges_resumes_from_before(location):
    job = Job(width=1024, device="cuda", fused=True)
    with stillframe.Checkpointer(location, job.state, every=1, keep=1) as ckpt:
        for step in range(1, 6):
            job.optim.param_groups[0]["lr"] = 0.01 if step < 4 else float("inf")
            job.train()
            ckpt.step(step)
        assert ckpt.restore() == 3


KILLED = """
import os, sys, torch, stillframe
from helpers import Job, assert_same, copy_of

torch.use_deterministic_algorithms(True)
expected = copy_of(Job(width=2048, device="cuda", fused=True).train(20).state)
job = Job(width=2048, device="cuda", fused=True)
with stillframe.Checkpointer(sys.argv[1], job.state, every=8) as ckpt:
    done = ckpt.restore()
    for step in range(done + 1, 21):
        job.train()
        ckpt.step(step)
        if step == 13 and not ckpt.resumed:
            os.kill(os.getpid(), 9)
assert_same(copy_of(job.state), expected)
print(done, ckpt.stats()["resumed_from_memory"])
"""


def test_a_killed_job_resumes_from_memory_bit_for_bit(location):
    job = python_command(KILLED, location)
    result = stillframe_command("run", "--memory-every=1", "--", *job, env=ENVIRONMENT)
    assert result.stdout in ("12 True\n", "13 True\n")


TAKES_A_CONTEXT = """
import os, signal, sys, time, torch, stillframe
from machines import standbys_of
import eager

with stillframe.Checkpointer("run", {"w": eager.ones}, every=1) as ckpt:
    ckpt.step(ckpt.restore() + 1)
    while not ckpt.resumed and not standbys_of(os.getppid()):
        time.sleep(0.1)
    if not ckpt.resumed:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_standby_makes_no_import_that_takes_gpu_memory(tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "eager.py").write_text("import torch; ones = torch.ones(1, device='cuda')")
    environment = ENVIRONMENT | {"PYTHONPATH": f"{packages}:{ENVIRONMENT['PYTHONPATH']}"}
    said = stillframe_command(
        "run", *python_command(TAKES_A_CONTEXT), env=environment, cwd=tmp_path
    ).stderr
    assert "restart 1, from the standby" in said
    assert "the imports from eager on are made cold, since it takes GPU memory" in said


TWO_RANKS = """
import sys, torch, stillframe
from helpers import assert_same
from ranks import RankJob, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

def shard(rank, value):
    local = torch.full([2 - rank, 2**19], value + rank, device="cuda")
    mesh = init_device_mesh("cuda", (2,))
    return DTensor.from_local(local, mesh, [Shard(0)], shape=(3, 2**19), stride=(2**19, 1))

def main(rank, first):
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(0)
    job = RankJob("ddp", seed=first, width=1500, device="cuda")
    state = job.state | {"shard": shard(rank, 7.0 * first)}
    with stillframe.Checkpointer(sys.argv[1], state, every=2) as ckpt:
        for step in range(ckpt.restore() + 1, 7):
            job.train()
            ckpt.step(step)
        job.train(2)
    return job.own(), state["shard"].to_local().cpu(), ckpt.stats()["dropped"]

assert_same(on_ranks(2, lambda rank: main(rank, 1)), on_ranks(2, lambda rank: main(rank, 0)))
"""


def test_two_ranks_on_one_gpu_save_and_resume(location):
    run(python_command(TWO_RANKS, location), env=ENVIRONMENT)
    stillframe_command("verify", location)
    loaded = stillframe.load(location)
    assert loaded["shard"].is_cuda and loaded["shard"][:, -1].tolist() == [7, 7, 8]
    trained = 3 * sum(tensor.nbytes for tensor in loaded["model"].values())
    assert stillframe.snapshots(location)[-1].stored_bytes < 1.1 * trained


@pytest.mark.parametrize("graphed", [False, True])
def test_a_clean_end_stores_the_last_step_unless_a_graph_has_moved_it(location, graphed):
    job = Job(device="cuda", capturable=True).train(3)
    # The graph reads these gradients, which the next backward pass would free.
    graph, _gradients = torch.cuda.CUDAGraph(), [p.grad for p in job.model.parameters()]
    with torch.cuda.graph(graph):
        job.optim.step()
    with stillframe.Checkpointer(location, job.state, every=1000) as ckpt:
        ckpt.step(1)
        job.train()
        torch.cuda._sleep(2_000_000_000)
        ckpt.step(2)
        assert not torch.cuda.current_stream().query()
        expected, drawn = copy_of(job.state), torch.cuda.get_rng_state()
        graph.replay() if graphed else job.backward()
    assert [row.step for row in stillframe.snapshots(location)] == ([] if graphed else [2])
    if not graphed:
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.restore()
        assert_same(copy_of(job.state), expected)
        assert_same(torch.cuda.get_rng_state(), drawn)
