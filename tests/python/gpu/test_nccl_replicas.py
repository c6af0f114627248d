"""HSDP and ZeroRedundancyOptimizer on four NCCL ranks that share one GPU."""

import pytest
from machines import ONE_GPU
from replica_job import check_a_lost_machine


@pytest.mark.parametrize("kind", ["across", "zero"])
def test_a_new_machine_resumes_from_its_peer(tmp_path, kind):
    check_a_lost_machine(tmp_path, kind, **ONE_GPU)
