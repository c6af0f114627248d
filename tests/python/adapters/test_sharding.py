"""FSDP2 and HSDP under Trainer and Accelerate, killed and resumed."""

import pytest
from settings import LONG
from trainer_job import FSDP2, AcceleratedJob, TrainerJob, hybrid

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
