import os
import sys
import time

import pytest
import torch
from helpers import Job, assert_same, copy_of, flip_bit, run, steps_in, stored_file

import stillframe

MIB = 2**20
WIDE = 4096  # 400 MB of state, whose drain outlasts a step


def train_and_compare(location, job, steps=4, train=None, **options):
    """Snapshots every step while training goes on; each must equal a clone made at its call."""
    clones = {}
    with stillframe.Checkpointer(location, job.state, every=1, keep=None, **options) as ckpt:
        for step in range(1, steps + 1):
            (train or job.train)()
            clones[step] = copy_of(job.state)
            assert ckpt.step(step)
        (train or job.train)()
        ckpt.save(steps + 1)
    for step in steps_in(location)[:-1]:
        assert_same(stillframe.load(location, step), clones[step])
    return ckpt.stats()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "limits",
    [{}, {"spare_bytes": 0}, {"spare_bytes": 96 * MIB, "staging_bytes": 32 * MIB}],
    ids=str,
)
def test_snapshots_taken_while_training_equal_a_clone_made_at_the_call(location, fused, limits):
    stats = train_and_compare(location, Job(width=WIDE, device="cuda", fused=fused), **limits)
    assert (stats["committed"], stats["dropped"]) == (5, 0)
    assert stats["spare_peak_bytes"] <= stats["spare_bytes"] == limits.get("spare_bytes", 128 * MIB)
    assert stats["staging_bytes"] <= limits.get("staging_bytes", stats["state_bytes"] + 128 * MIB)


def test_training_on_another_stream(location):
    with torch.cuda.stream(torch.cuda.Stream()):
        stats = train_and_compare(location, Job(width=WIDE, device="cuda"))
    assert stats["dropped"] == 0


def test_a_run_resumes_bit_for_bit(location):
    job = Job(device="cuda", fused=True)
    with stillframe.Checkpointer(location, job.state, every=2) as ckpt:
        for step in range(1, 6):
            job.train()
            ckpt.step(step)
    resumed = Job(seed=1, device="cuda", fused=True)
    assert stillframe.Checkpointer(location, resumed.state).restore(4) == 4
    assert_same(copy_of(resumed.train().state), copy_of(job.state))


def test_step_does_not_wait_for_the_gpu(location):
    job = Job(device="cuda").train()
    with stillframe.Checkpointer(location, job.state, every=1) as ckpt:
        ckpt.step(1)
        job.train()
        ckpt.wait()
        torch.cuda._sleep(2_000_000_000)
        ckpt.step(2)
        assert not torch.cuda.current_stream().query()


def test_the_first_automatic_snapshot_comes_once_its_memory_is_pinned(location):
    job = Job(width=WIDE, device="cuda").train()
    with stillframe.Checkpointer(location, job.state) as ckpt:
        assert not ckpt.step(1)
        step, staged = 2, 0
        while not ckpt.step(step):
            job.train()
            step, staged = step + 1, ckpt.stats()["staging_bytes"]
        expected = copy_of(job.state)
    assert staged > ckpt.stats()["state_bytes"] / 2 and ckpt.stats()["stalled_seconds"] == 0
    assert_same(stillframe.load(location, step), expected)


def test_saves_of_a_partly_frozen_state_hold_what_changed_and_what_did_not(location):
    state = {f"t{n}": torch.randn(3 * MIB + n, device="cuda") for n in range(12)}
    clones = {}
    with stillframe.Checkpointer(location, state, keep=None) as ckpt:
        for step in range(1, 7):
            state[f"t{step}"][step * MIB // 2] += 1
            state["t0"].neg_()
            clones[step] = copy_of(state)
            ckpt.save(step)
    for step, expected in clones.items():
        assert_same(stillframe.load(location, step), expected)


def test_save_is_safe_against_anything_done_afterwards(location):
    job = Job(width=WIDE, device="cuda").train()
    expected = copy_of(job.state)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        torch.cuda._sleep(200_000_000)
        ckpt.save(1)
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for parameter in job.model.parameters():
                parameter.zero_()
        job.optim.state.clear()
        torch.cuda.empty_cache()
    assert_same(stillframe.load(location), expected)


class Renormalising(Job):
    """Its embedding rescales its own rows during the forward pass."""

    def __init__(self):
        super().__init__(width=WIDE, device="cuda")
        self.table = torch.nn.Embedding(1024, WIDE, max_norm=1.0, device="cuda")
        self.optim.add_param_group({"params": self.table.parameters()})
        self.state["table"] = self.table

    def backward(self):
        rows = self.table(torch.arange(1024, device="cuda"))
        super().backward()
        (-rows.square().sum()).backward()


def test_a_parameter_changed_during_forward_is_never_committed_torn(location, caplog):
    stats = train_and_compare(location, Renormalising(), steps=5)
    assert stats["dropped"] == 1
    assert "table/weight changed before the optimizer step" in caplog.text

    job = Renormalising()
    with stillframe.Checkpointer(location, job.state, every=1) as ckpt:
        done = ckpt.restore()
        for step in range(done + 1, done + 4):
            job.train()
            ckpt.step(step)
    assert ckpt.stats()["dropped"] == 0


def test_memory_freed_under_a_snapshot_costs_only_that_snapshot(location):
    job = Job(width=WIDE, device="cuda").train()
    job.state["frozen"] = frozen = torch.nn.Linear(2 * WIDE, 2 * WIDE, device="cuda")
    with stillframe.Checkpointer(location, job.state, every=1, staging_bytes=8 * MIB) as ckpt:
        ckpt.step(1)
        frozen.weight.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        job.train()
        frozen.weight.data = torch.ones(2 * WIDE, 2 * WIDE, device="cuda")
        ckpt.step(2)
        expected = copy_of(job.state)
    assert steps_in(location) == [2]
    assert_same(stillframe.load(location), expected)


def test_a_replaced_parameter_is_saved_and_its_old_memory_is_not_kept(location):
    job = Job(width=1024, device="cuda").train()
    with stillframe.Checkpointer(location, job.state, every=1) as ckpt:
        ckpt.step(1)
        job.train()
        before = torch.cuda.memory_allocated()
        job.model[0].weight.data = torch.ones(1024, 1024, device="cuda")
        assert torch.cuda.memory_allocated() == before
        ckpt.step(2)
    assert_same(stillframe.load(location), copy_of(job.state))


def test_a_nearly_full_gpu_saves_and_restores(location, caplog):
    job = Job(width=WIDE, device="cuda", fused=True).train(2)
    job.state["slice"] = torch.randn(8192, 8192, device="cuda")[:, ::2]
    stillframe.save(torch.ones(1, device="cuda"), location.with_name("load the kernels"))
    torch.cuda.empty_cache()
    filler = torch.empty(torch.cuda.mem_get_info()[0] - 100 * MIB, dtype=torch.uint8, device="cuda")
    try:
        with stillframe.Checkpointer(location, job.state, every=1) as ckpt:
            ckpt.step(1)
            expected = [parameter.detach().cpu() for parameter in job.model.parameters()]
            job.optim.step()
            assert ckpt.restore() == 1
        assert ckpt.stats()["spare_peak_bytes"] == 0
        assert_same([parameter.detach().cpu() for parameter in job.model.parameters()], expected)
    finally:
        del filler
        torch.cuda.empty_cache()


def test_torch_compile(location):
    job = Job(width=1024, device="cuda")
    plain, job.model = job.model, torch.compile(job.model)
    update = torch.compile(job.optim.step)

    def train():
        job.optim.zero_grad()
        job.model(torch.randn(8, 1024, device="cuda")).square().mean().backward()
        update()

    assert train_and_compare(location, job, train=train)["dropped"] == 0
    assert list(stillframe.load(location)["model"]) == list(plain.state_dict())


def graph_of_a_step(job):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        job.train(3)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job.train()
    return graph


def test_cuda_graphs_keep_their_addresses_through_a_restore(location):
    rate = torch.tensor(0.01, device="cuda")
    job = Job(width=1024, device="cuda", capturable=True, lr=rate)
    graph = graph_of_a_step(job)
    with stillframe.Checkpointer(location, job.state, every=1) as ckpt:
        ckpt.step(1)
        ckpt.fence()
        graph.replay()
        expected = copy_of(job.state)
        rate.fill_(0.5)
        graph.replay()
        assert ckpt.restore() == 1
        graph.replay()
    assert job.optim.param_groups[0]["lr"] is rate
    assert_same(copy_of(job.state), expected)


def test_a_graph_that_steps_with_no_fence_is_learned(location):
    job = Job(width=WIDE, device="cuda", capturable=True)
    stats = train_and_compare(location, job, steps=6, train=graph_of_a_step(job).replay)
    assert stats["committed"] >= 4


def test_a_graph_can_be_captured_while_a_snapshot_is_under_way(location):
    job = Job(width=WIDE, device="cuda").train()
    counter = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with stillframe.Checkpointer(location, job.state, every=1, staging_bytes=16 * MIB) as ckpt:
        ckpt.step(1)
        with torch.cuda.graph(graph):
            counter += 1
            time.sleep(0.5)
        graph.replay()
    assert counter.item() == 1
    assert_same(stillframe.load(location), copy_of(job.state))


@pytest.mark.parametrize(
    "tests", ["equal_a_clone and True", "freed_under or anything_done", "nearly_full"]
)
def test_expandable_segments(tests):
    run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"({tests}) and not expandable"],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    )


def test_damage_never_reaches_the_gpu(location, caplog):
    job = Job(width=1024, device="cuda")
    with stillframe.Checkpointer(location, job.state) as ckpt:
        expected = copy_of(job.train().state)
        ckpt.save(1)
        job.train()
        ckpt.save(2)
        ckpt.wait()
        flip_bit(stored_file(location, 2, "data"), 8 * 9 * MIB)
        assert ckpt.restore() == 1
    assert_same(copy_of(job.state), expected)
    assert "passing over step 2" in caplog.text


def test_views_and_layouts_on_the_gpu(location):
    def views(base):
        images = base.new_empty(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
        alone = base.clone()[::3, 1::2]
        return {"base": base, "row": base[5], "t": base.t(), "images": images.normal_(), "a": alone}

    saved = views(torch.randn(1000, 700, device="cuda", dtype=torch.bfloat16))
    stillframe.save({"views": saved}, location)
    live = views(torch.zeros_like(saved["base"]))
    live["images"] = live["images"].contiguous()
    stillframe.Checkpointer(location, {"views": live}).restore()
    assert_same(live, saved)
    loaded = stillframe.load(location)["views"]
    assert_same(loaded, saved)
    assert loaded["t"].is_cuda and loaded["t"].data_ptr() == loaded["base"].data_ptr()
    assert stillframe.load(location, device="cpu")["views"]["t"].is_cpu


def test_a_run_moves_between_the_gpu_and_the_cpu(location):
    gpu, cpu = Job(device="cuda").train(2), Job(seed=1)
    stillframe.save(gpu.state, location, 2)
    assert stillframe.Checkpointer(location, cpu.state).restore() == 2
    assert_same(copy_of(cpu.state), copy_of(gpu.state))
    stillframe.save(cpu.train().state, location, 3)
    assert stillframe.Checkpointer(location, gpu.state).restore() == 3
    assert_same(copy_of(gpu.state), copy_of(cpu.state))
    gpu.train()


def test_forked_loader_workers_carry_on_beside_a_snapshot(location):
    job = Job(width=WIDE, device="cuda").train()
    with stillframe.Checkpointer(location, job.state, every=1) as ckpt:
        ckpt.step(1)
        loader = torch.utils.data.DataLoader(
            range(8), num_workers=2, multiprocessing_context="fork"
        )
        assert [int(batch) for batch in loader] == list(range(8))
    assert_same(stillframe.load(location), copy_of(job.state))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("limits", [{}, {"spare_bytes": 0, "staging_bytes": 32 * MIB}], ids=str)
def test_frozen_layers_are_stored_twice_and_no_more(location, compress, limits):
    job = Job(width=1024, device="cuda")
    job.state["frozen"] = torch.nn.Linear(WIDE, 2 * WIDE, device="cuda")
    stats = train_and_compare(location, job, steps=5, compress=compress, **limits)
    assert stats["dropped"] == 0
    assert stats["unchanged_bytes"] >= 4 * job.state["frozen"].weight.nbytes
    expected = copy_of(job.state)
    job.state["frozen"].reset_parameters()
    assert stillframe.Checkpointer(location, job.state).restore() == 6
    assert_same(copy_of(job.state), expected)
