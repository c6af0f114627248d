"""Random jobs, stopped at random, end on the bits of one that never stopped, or are refused.

A failing case is named for its seed. STILLFRAME_TEST_LONG=1 tries twenty times as many.
"""

import random
from functools import partial

import pytest
import stacks
import torch
from helpers import assert_same, steps_in
from random_jobs import (
    OPTIMIZERS,
    SCHEDULERS,
    STEPS,
    Job,
    Plan,
    freeze,
    halve_lr,
    stop_at_each,
    switch_mode,
    undisturbed,
    unfreeze,
)
from settings import LONG
from torch import optim
from torch.optim import lr_scheduler as schedules

import stillframe

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_heap")]
SEEDS = range(1200 if LONG else 30)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_unchanged_script_ends_on_the_same_bits(location, caplog, seed):
    expected = undisturbed(plan := Plan(seed))
    stop_at_each(location, plan)
    job = Job(plan, 99)
    assert job.run(location) == plan.stops[-1] // plan.every * plan.every
    assert_same(job.outcome(), expected)
    assert "the script has changed" not in caplog.text


def edit_in_place(job, step):
    """Does to a living job what the edit means. Returns False if it can have no meaning."""
    edit, groups = job.plan.edit, job.optim.param_groups
    is_plateau = isinstance(job.sched, schedules.ReduceLROnPlateau)
    if "frozen" in edit:
        job.model[0].requires_grad_(False)
    elif "weight_decay" in edit or not job.sched or is_plateau:
        if "lr" in edit and groups[0]["lr"] != 0.01:
            return False
        for group in (*groups, job.optim.defaults):
            group.update(edit)
    else:
        rates = []
        for lr in (0.01, edit["lr"]):
            twin = optim.SGD([torch.zeros(1)], lr)
            sched = job.plan.scheduler(twin)
            for _ in range(step):
                sched.step()
            rates.append(twin.param_groups[0])
        if groups[0]["lr"] != rates[0]["lr"]:
            return False
        job.sched.load_state_dict(sched.state_dict())
        groups[0].update(lr=rates[1]["lr"], initial_lr=edit["lr"])
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_an_edited_script_is_obeyed_exactly_or_refused(location, seed):
    stop_at_each(location, plan := Plan(seed))
    saved = steps_in(location)
    living = Job(plan, 0)
    has_meaning = [edit_in_place(living, step) for step, _ in living.steps() if step == saved[-1]]
    expected = living.outcome()
    if has_meaning == [False]:
        with pytest.raises(stillframe.MismatchError, match="training has moved"):
            Job(plan, 98, **plan.edit).run(location)
        assert steps_in(location) == saved
        (job := Job(plan, 99)).run(location)
    else:
        Job(plan, 98, **plan.edit).run(location, min(saved[-1] + plan.every, STEPS - 1))
        (job := Job(plan, 99, **plan.edit)).run(location)
    assert_same(job.outcome(), expected)


@pytest.mark.parametrize("seed", SEEDS[::20])
@pytest.mark.parametrize("stack", stacks.STACKS)
def test_each_stack_ends_on_the_same_bits(tmp_path, stack, seed):
    rng = random.Random(f"{stack} {seed}")
    changes = [freeze, unfreeze, switch_mode, halve_lr]
    during = {
        step: (rng.choice(changes), rng.choice(["body", "norm"]))
        for step in rng.sample(range(2, stacks.STEPS + 1), 3)
    }
    kind = rng.choice(OPTIMIZERS)
    scheduler = rng.choice(SCHEDULERS[:5])

    def change(function, name, script):
        function(script, getattr(script.model, name))

    def start(where, crash_after=None):
        actions = {step: partial(change, *chosen) for step, chosen in during.items()}
        script = stacks.Script(lambda m: kind(m.parameters(), lr=0.01), scheduler, during=actions)
        return stacks.start(stack, tmp_path / where, script, crash_after)

    for stop in sorted(rng.sample(range(1, stacks.STEPS), 2)):
        start("run", stop)
    assert_same(start("run").outcome(), start("whole").outcome())
