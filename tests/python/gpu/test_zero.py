"""A real DeepSpeed engine on two NCCL ranks, whose tensors leave the GPU as it trains."""

import os
import sys

import pytest
from helpers import run_python
from machines import ONE_GPU
from settings import SUPPORT
from zero import needs_deepspeed

pytestmark = needs_deepspeed


def in_a_new_process(code, directory):
    """This one has started CUDA, and so cannot fork the ranks."""
    start = "import pathlib, sys\nfrom zero import *\nhere = pathlib.Path(sys.argv[1])\n"
    path = {"PYTHONPATH": os.pathsep.join([str(SUPPORT), *sys.path])}
    run_python(start + code, directory, env=os.environ | ONE_GPU | path)


@pytest.mark.parametrize("setups", ["SETUPS", "RARER_SETUPS", "COMPILED_SETUPS | FUSED_SETUPS"])
def test_each_stage_and_precision_resumes_bit_for_bit(tmp_path, setups):
    each = f"[assert_resumes(here / name, config) for name, config in ({setups}).items()]"
    in_a_new_process(f"on_zero_ranks(2, lambda rank: len({each}), 'cuda')", tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_killed_loop_ends_on_the_same_bits(tmp_path, stage):
    in_a_new_process(f"assert_resumes_after_a_kill(here, config_of({stage}), 'cuda')", tmp_path)
