"""A wrapper resumes exactly, or is refused when the Checkpointer is made."""

import pytest
import torch
from helpers import Job, assert_same, copy_of, steps_in
from torch import nn

import stillframe
from ranks import on_ranks


def assert_refused(location, state, why):
    with pytest.raises(stillframe.UsageError, match=why):
        stillframe.Checkpointer(location, state)


def assert_resumes(location, build):
    """`build` takes a seed, and gives a Job."""

    def train(seed, location, stop):
        job = build(seed)
        with stillframe.Checkpointer(location, job.state, every=2) as ckpt:
            for step in range(ckpt.restore() + 1, stop + 1):
                job.train()
                ckpt.step(step)
        return copy_of(job.model)

    train(0, location, 3)
    assert_same(train(1, location, 6), train(0, location.with_name("whole"), 6))


class MasterJob(Job):
    def __init__(self, seed, flat=False):
        super().__init__(seed)
        weights = [parameter.detach().double() for parameter in self.model.parameters()]
        self.masters = [torch.cat([w.flatten() for w in weights])] if flat else weights
        self.state["optim"] = self.optim = torch.optim.AdamW(self.masters, lr=0.01)

    def train(self):
        self.model.zero_grad()
        self.backward()
        for master, parameter in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = parameter.grad.double()
        self.optim.step()
        for master, parameter in zip(self.masters, self.model.parameters(), strict=True):
            parameter.data.copy_(master)


def test_master_weights_must_be_in_the_state(location):
    for flat in (False, True):
        assert_refused(location, MasterJob(0, flat).state, "optim could not .* trains copies")

    def build(seed):
        job = MasterJob(seed)
        job.state["masters"] = job.masters
        return job

    assert_resumes(location, build)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = torch.optim.AdamW(self.param_groups[0]["params"], lr=lr)

    def step(self):
        self.base.step()


def test_an_optimizer_that_hides_another_is_refused_with_a_remedy_that_works(location):
    assert_refused(location, Job(optimizer=Wrapper).state, r"AdamW that it wraps\. Put its \.base")

    def build(seed):
        job = Job(seed, optimizer=Wrapper)
        job.state["base"] = job.optim.base
        return job

    assert_resumes(location, build)


def test_lightnings_optimizer_is_refused_and_accelerates_resumes(location, request):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from lightning.pytorch.core.optimizer import LightningOptimizer

    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    assert_refused(location, {"optim": LightningOptimizer(Job().optim)}, r"its \._optimizer")

    def build(seed):
        job = Job(seed)
        job.state["optim"] = job.optim = Accelerator(cpu=True).prepare(job.optim)
        return job

    assert_resumes(location, build)


def test_fsdp_1_resumes_and_a_pipelines_stage_is_refused(location):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def build(seed):
        job = Job(seed)
        job.model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 3))
        wrapped = FullyShardedDataParallel(job.model, device_id=torch.device("cpu"))
        job.optim = torch.optim.AdamW(wrapped.parameters())
        job.backward = lambda: (job.optim.zero_grad(), wrapped(torch.randn(16)).sum().backward())
        job.model, job.state = wrapped, {"model": wrapped, "optim": job.optim}
        return job

    def main(rank):
        assert_resumes(location, build)
        stage = PipelineStage(nn.Linear(2, 2), rank, 2, torch.device("cpu"))
        for thing in (stage, ScheduleGPipe(stage, 2)):
            assert_refused(location, {"stage": thing}, r"\.submod")

    on_ranks(2, main)


@pytest.mark.parametrize("kind", ["optim", "sched", "scaler"])
def test_a_state_dict_from_before_training_is_refused_unless_the_loop_renews_it(tmp_path, kind):
    job = Job()
    sched = torch.optim.lr_scheduler.StepLR(job.optim, 1)
    owner = {"optim": job.optim, "sched": sched, "scaler": torch.amp.GradScaler("cpu")}[kind]
    state = {"model": job.model.state_dict(), "parts": {kind: owner.state_dict()}}
    with (
        pytest.raises(stillframe.UsageError, match=f"^parts/{kind} is the result of a state_dict"),
        stillframe.Checkpointer(tmp_path / "stale", state) as ckpt,
    ):
        job.train()
        ckpt.step(1)
    assert steps_in(tmp_path / "stale") == []

    with stillframe.Checkpointer(tmp_path / "renewed", state) as ckpt:
        state["parts"][kind] = owner.state_dict()
        ckpt.step(1)
    with stillframe.Checkpointer(tmp_path / "converted", state) as ckpt:
        ckpt.save(1)
    assert steps_in(tmp_path / "renewed") == steps_in(tmp_path / "converted") == [1]
