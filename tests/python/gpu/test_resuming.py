"""On a GPU too, a resume is exact and follows the script, in every stack."""

from functools import partial

import pytest
import stacks
import torch
import torchmetrics
from accelerate.state import AcceleratorState
from helpers import assert_same
from random_jobs import Job, Plan, stop_at_each, undisturbed
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def forget_device():
    """Accelerate keeps to the first device that a process names."""
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


def on_host(outcome):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, outcome)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_job_ends_on_the_same_bits(location, seed):
    expected = undisturbed(plan := Plan(seed, "cuda"))
    stop_at_each(location, plan)
    (job := Job(plan, 99)).run(location)
    assert_same(on_host(job.outcome()), on_host(expected))


@pytest.mark.parametrize("stack", stacks.STACKS)
def test_each_stack_resumes_exactly_and_takes_a_new_lr(tmp_path, stack):
    def built(model):
        model.body.requires_grad_(False)
        model.head = torch.nn.Sequential(model.head, torch.nn.Dropout(0 if "dcp" in stack else 0.3))
        model.metric = torchmetrics.MeanMetric()

    def start(where, crash_after=None, lr=0.5):
        script = stacks.Script(
            partial(stacks.adam, lr=lr, fused=True),
            partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
            built,
            {2: lambda s: s.model.requires_grad_(True)},
            "cuda",
        )
        return on_host(stacks.start(stack, tmp_path / where, script, crash_after).outcome())

    start("run", 3)
    assert_same(start("run"), start("whole"))
    start("edited", 3)
    assert start("edited", lr=0.25)["lr"] == [0.25 / 2**stacks.STEPS]
