"""Trainer and Accelerate on a GPU, killed and resumed: FSDP2 on two NCCL ranks, and an EMA."""

import pytest
from trainer_job import FSDP2, AcceleratedJob, TrainerJob


@pytest.mark.parametrize(("kind", "arguments"), [(TrainerJob, FSDP2), (AcceleratedJob, {})])
def test_fsdp2_ends_on_the_bits_of_an_unbroken_run(location, kind, arguments):
    job = kind(location, arguments, device="cuda")
    assert job.assert_resumes_from(4)["placements"] == {"S(0)"}


def test_an_ema_is_never_changed_while_it_is_copied(location):
    assert TrainerJob(location, ranks=1, device="cuda", ema=True).assert_resumes_from(4)["ema"]
