"""From a GPU to a bucket, and back."""

import pytest
import torch
from helpers import Job, assert_same, stillframe_command
from torch.utils._pytree import tree_map_only

from stillframe import Checkpointer


def on_host(job):
    held = [job.model.state_dict(), job.optim.state_dict()["state"]]
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, held)


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"staging_bytes": "16M"}], ids=str)
def test_a_job_resumes_from_a_bucket_on_the_same_bits(bucket, options):
    expected = on_host(Job(width=4096, device="cuda").train(6))
    for seed, last in enumerate((3, 6)):
        job = Job(seed, width=4096, device="cuda")
        with Checkpointer(bucket.url(), job.state, every=1, **options) as ckpt:
            done = ckpt.restore()
            assert done == last - 3
            for step in range(done + 1, last + 1):
                job.train()
                ckpt.step(step)
        assert ckpt.stats()["committed"] == 3
    assert_same(on_host(job), expected)
    stillframe_command("verify", bucket.url())
