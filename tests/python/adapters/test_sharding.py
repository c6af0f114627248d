"""FSDP2 and HSDP under Trainer and Accelerate, killed and resumed."""

import pytest
import torch
from helpers import assert_same
from settings import LONG
from trainer_job import FSDP2, AcceleratedJob, TrainerJob, hybrid

import stillframe
from ranks import RankJob, on_ranks

JOBS = {"trainer": (TrainerJob, FSDP2), "accelerate": (AcceleratedJob, {})}


@pytest.mark.parametrize("stack", JOBS)
def test_fsdp2_ends_on_the_bits_of_an_unbroken_run(location, stack):
    kind, arguments = JOBS[stack]
    assert kind(location, arguments).assert_resumes_from(3, 4)["placements"] == {"S(0)"}


@pytest.mark.skipif(not LONG, reason="four ranks are for `make test-long`")
@pytest.mark.parametrize("stack", JOBS)
def test_hsdp_ends_on_the_bits_of_an_unbroken_run(location, stack):
    kind, arguments = JOBS[stack]
    job = kind(location, arguments | hybrid(2, 2), ranks=4)
    assert job.assert_resumes_from(3, 4)["placements"] == {"RS(0)"}


def test_a_restore_discards_the_gradients_that_fsdp2_has_not_reduced(location):
    def main(rank):
        job = RankJob("fsdp").train()
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.save(1)
            expected = job.train().own()
            job.model.set_requires_gradient_sync(False)
            job.model(torch.randn(8, job.width)).sum().backward()
            job.model.set_requires_gradient_sync(True)
            ckpt.restore()
            assert_same(job.train().own(), expected)

    on_ranks(2, main)
