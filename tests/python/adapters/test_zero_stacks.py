"""DeepSpeed under Trainer and Accelerate, killed and resumed."""

from settings import LONG
from zero import in_a_new_process, needs_deepspeed


@needs_deepspeed
def test_trainer_and_accelerate_end_on_the_bits_of_an_unbroken_run(tmp_path):
    cases = "z.CASES, kills=(3, 4)" if LONG else "['trainer-2', 'trainer-3', 'accelerate-3']"
    in_a_new_process(f"import zero_stacks as z; z.check(here, {cases})", tmp_path)
