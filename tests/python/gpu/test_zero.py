"""A real DeepSpeed engine on two NCCL ranks, whose tensors leave the GPU as it trains."""

import pytest
from zero import in_a_new_process, needs_deepspeed

pytestmark = needs_deepspeed


@pytest.mark.parametrize("setups", ["SETUPS", "RARER_SETUPS", "COMPILED_SETUPS | FUSED_SETUPS"])
def test_each_stage_and_precision_resumes_bit_for_bit(tmp_path, setups):
    each = f"[assert_resumes(here / name, config) for name, config in ({setups}).items()]"
    in_a_new_process(f"on_zero_ranks(2, lambda rank: len({each}), 'cuda')", tmp_path, "cuda")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_killed_loop_ends_on_the_same_bits(tmp_path, stage):
    in_a_new_process(
        f"assert_resumes_after_a_kill(here, config_of({stage}), 'cuda')", tmp_path, "cuda"
    )


@pytest.mark.parametrize("case", ["trainer-2", "trainer-3", "accelerate-3"])
def test_trainer_and_accelerate_end_on_the_same_bits(tmp_path, case):
    in_a_new_process(
        f"import zero_stacks as z; z.check(here, ['{case}'], 'cuda')", tmp_path, "cuda"
    )
