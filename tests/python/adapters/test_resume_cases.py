"""In every stack a resume is exact, follows what the script changed, or is refused."""

import re
from functools import partial

import pytest
import torch
import torchmetrics
from helpers import assert_same, steps_in
from stacks import REFUSALS, STACKS, STEPS, Script, adam, start
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler as schedules

import stillframe

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_heap")]
every_stack = pytest.mark.parametrize("stack", STACKS)
and_a_wrapper = pytest.mark.parametrize("stack", [*STACKS, "wrapped"])


def freeze_body(model):
    model.body.requires_grad_(False)


def head_only(model, **options):
    return torch.optim.AdamW(model.head.parameters(), **({"lr": 0.01} | options))


def trainable(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def add_body(script):
    script.optim.add_param_group({"params": script.model.body.parameters(), "eps": 1e-6})


def add_scheduled_body(script):
    script.optim.add_param_group({"params": script.model.body.parameters(), "initial_lr": 0.1})
    script.sched.base_lrs.append(0.1)
    script.sched.lr_lambdas.append(script.sched.lr_lambdas[0])


def linear(optim, steps=10):
    return schedules.LambdaLR(optim, lambda step: 1 - step / steps)


def halve_lr(script):
    for group in script.optim.param_groups:
        group["lr"] /= 2


def prune_body(script):
    prune.l1_unstructured(script.model.body, "weight", 0.25)


def cosine(optim, steps=10):
    return schedules.CosineAnnealingLR(optim, steps)


def warm_then_decay(optim, turn=2):
    parts = [schedules.LinearLR(optim, 0.1, total_iters=turn), schedules.ExponentialLR(optim, 0.9)]
    return schedules.SequentialLR(optim, parts, [turn])


class Rotating(torch.optim.Optimizer):
    """Its state is column-major, and of a wider dtype than the parameters."""

    def __init__(self, model):
        super().__init__([model.body.weight, model.head.weight], {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                if not state:
                    state["basis"] = torch.linalg.qr(parameter.double()).Q
                assert state["basis"].stride() == (1, 4)
                parameter -= 0.01 * (state["basis"] @ parameter.grad.double()).float()
        return loss


def with_metric(kind):
    return lambda model: setattr(model, "metric", kind())


MID_RUN = {
    "unfrozen": {"built": freeze_body, "during": {2: lambda s: s.model.requires_grad_(True)}},
    "frozen, and then unfrozen": {
        "during": {2: lambda s: freeze_body(s.model), 5: lambda s: s.model.requires_grad_(True)}
    },
    "a norm put in eval mode": {"during": {2: lambda s: s.model.norm.eval()}},
    "a norm that stops tracking": {
        "during": {2: lambda s: setattr(s.model.norm, "track_running_stats", False)}
    },
    "a norm's momentum": {"during": {2: lambda s: setattr(s.model.norm, "momentum", 0.5)}},
    "a scheduled group added": {
        "optimizer": head_only,
        "scheduler": linear,
        "during": {2: add_scheduled_body},
    },
    "a group added": {"optimizer": head_only, "during": {2: add_body}},
    "a group enlarged": {
        "optimizer": head_only,
        "during": {2: lambda s: s.optim.param_groups[0]["params"].append(s.model.body.weight)},
    },
    "lr set by hand": {"scheduler": cosine, "during": {2: halve_lr}},
    "own strides and dtype": {"optimizer": Rotating},
    "a mean": {"built": with_metric(torchmetrics.MeanMetric)},
    "a metric of lists": {"built": with_metric(torchmetrics.CatMetric)},
    "a running mean": {"built": with_metric(partial(torchmetrics.RunningMean, 4))},
    "pruned twice": {"during": {2: prune_body, 4: prune_body}},
    "pruned for good": {
        "during": {2: prune_body, 3: lambda s: prune.remove(s.model.body, "weight")}
    },
    "lazy": {"built": lambda model: setattr(model, "head", nn.LazyLinear(4))},
}
# DCP compares the live tree with the snapshot before it calls any storage.
NOT_UNDER_DCP = ("pruned twice", "lazy")


# Trainer itself cannot count a lazy model's parameters.
CHANGES = [(s, c) for s in STACKS for c in MID_RUN if (s, c) != ("trainer", "lazy")]
CHANGES += [("wrapped", case) for case in ("unfrozen", "a group added", "a mean")]


@pytest.mark.parametrize(("stack", "case"), CHANGES)
def test_what_training_changed_comes_back_at_every_restart(tmp_path, caplog, stack, case):
    expected = start(stack, tmp_path / "whole", Script(**MID_RUN[case])).outcome()
    start(stack, tmp_path / "run", Script(**MID_RUN[case]), crash_after=3)
    if stack.startswith("dcp") and case in NOT_UNDER_DCP:
        with pytest.raises((*REFUSALS, RuntimeError, ValueError)):
            start(stack, tmp_path / "run", Script(**MID_RUN[case]))
        return
    start(stack, tmp_path / "run", Script(**MID_RUN[case]), crash_after=4)
    resumed = start(stack, tmp_path / "run", Script(**MID_RUN[case]))
    assert min(resumed.options) == 5
    assert_same(resumed.outcome(), expected)
    assert "the script has changed" not in caplog.text


def one_cycle(optim, peak=0.1):
    return schedules.OneCycleLR(optim, peak, total_steps=10)


def tensor_lr(model, lr):
    return adam(model, lr=torch.tensor(lr), foreach=False)


# The script as it was, the script as it is now, and what the warning names
EDITS = {
    "lr": ({}, {"optimizer": partial(adam, lr=1e-5)}, "lr of .* from 0.01 to 1e-05"),
    "decay and betas": (
        {"scheduler": cosine},
        {"scheduler": cosine, "optimizer": partial(adam, weight_decay=0.0, betas=(0.5, 0.9))},
        "weight_decay of .* from 0.01 to 0.0",
    ),
    "lr under a schedule": (
        {"scheduler": warm_then_decay},
        {"scheduler": warm_then_decay, "optimizer": partial(adam, lr=0.5)},
        "lr of .* from 0.01 to 0.5",
    ),
    "lr in a tensor": (
        {"scheduler": cosine, "optimizer": partial(tensor_lr, lr=0.5)},
        {"scheduler": cosine, "optimizer": partial(tensor_lr, lr=0.25)},
        "lr of .* from 0.5 to 0.25",
    ),
    "a schedule's length": (
        {"scheduler": cosine},
        {"scheduler": partial(cosine, steps=40)},
        "T_max of .* from 10 to 40",
    ),
    "a schedule's function": (
        {"scheduler": linear},
        {"scheduler": partial(linear, steps=40)},
        "the function of",
    ),
    "a cycle's peak": ({"scheduler": one_cycle}, {"scheduler": partial(one_cycle, peak=0.3)}, "lr"),
    "fused": ({}, {"optimizer": partial(adam, fused=True)}, "fused of .* from None to True"),
}


def assert_options_as_if_whole(stack, tmp_path, resumed, now):
    expected = start(stack, tmp_path / "whole", Script(**now)).options
    for step, groups in resumed.options.items():
        for found, wanted in zip(groups, expected[step], strict=True):
            assert found.keys() == wanted.keys()
            assert all(found[key] == pytest.approx(wanted[key]) for key in wanted), step


@and_a_wrapper
@pytest.mark.parametrize("case", EDITS)
def test_an_option_that_the_script_changed_holds_and_is_said(tmp_path, caplog, stack, case):
    before, now, words = EDITS[case]
    start(stack, tmp_path / "run", Script(**before), crash_after=3)
    resumed = start(stack, tmp_path / "run", Script(**now), crash_after=4)
    assert list(resumed.options) == [4]
    assert any(re.search(f"script has changed .*{words}", m) for m in caplog.messages)
    caplog.clear()
    again = start(stack, tmp_path / "run", Script(**now))
    assert "the script has changed" not in caplog.text
    again.options |= resumed.options
    assert_options_as_if_whole(stack, tmp_path, again, now)


@pytest.mark.parametrize("stack", ["plain", "trainer", "accelerate", "lightning"])
def test_another_kind_of_schedule_takes_over_at_the_saved_step(tmp_path, caplog, stack):
    start(stack, tmp_path / "run", Script(scheduler=one_cycle), crash_after=3)
    resumed = start(stack, tmp_path / "run", Script(scheduler=linear))
    assert "from OneCycleLR to LambdaLR" in caplog.text
    assert_options_as_if_whole(stack, tmp_path, resumed, {"scheduler": linear})


@and_a_wrapper
@pytest.mark.parametrize("optimizer", [adam, trainable])
def test_a_layer_that_the_script_now_freezes_stays_as_it_was_saved(
    tmp_path, caplog, stack, optimizer
):
    saved = start(stack, tmp_path / "run", Script(optimizer), crash_after=3).outcome()
    if (stack, optimizer) == ("wrapped", trainable):
        with pytest.raises(stillframe.MismatchError, match="has another parameter"):
            start(stack, tmp_path / "run", Script(optimizer, built=freeze_body))
        return
    found = start(stack, tmp_path / "run", Script(optimizer, built=freeze_body)).outcome()
    assert "requires_grad of" in caplog.text
    assert_same(found["model"]["body.weight"], saved["model"]["body.weight"])
    assert found["state"]["head.weight"]["step"] == STEPS


@pytest.mark.parametrize("stack", ["plain", "trainer", "accelerate", "lightning", "dcp"])
@pytest.mark.parametrize("optimizer", [adam, trainable])
def test_a_layer_that_the_script_now_trains_joins_in(tmp_path, stack, optimizer):
    start(stack, tmp_path / "run", Script(optimizer, built=freeze_body), crash_after=4)
    state = start(stack, tmp_path / "run", Script(optimizer)).outcome()["state"]
    assert (state["body.weight"]["step"], state["head.weight"]["step"]) == (STEPS - 4, STEPS)


def swapped(model):
    layers = (model.head, model.body, model.norm)
    return torch.optim.AdamW([p for layer in layers for p in layer.parameters()], lr=0.01)


BY_HAND = {"during": {2: halve_lr}}
REFUSED = {
    "lr that was also set by hand": (
        BY_HAND,
        BY_HAND | {"optimizer": partial(adam, lr=0.5)},
        "from 0.01 to 0.5, and training has moved .*lr to 0.005. Build it as before",
    ),
    "a schedule that was overridden": (
        BY_HAND | {"scheduler": cosine},
        BY_HAND | {"scheduler": partial(cosine, steps=40)},
        "T_max .* and training has moved",
    ),
    "a cycle that is over": (
        {"scheduler": one_cycle},
        {"scheduler": lambda optim: schedules.OneCycleLR(optim, 0.1, total_steps=2)},
        "the new schedule fails",
    ),
    "amsgrad": ({}, {"optimizer": partial(adam, amsgrad=True)}, "turned on amsgrad|Missing key"),
    "another optimizer": (
        {},
        {"optimizer": lambda model: torch.optim.RMSprop(model.parameters())},
        "another optimizer|Missing key",
    ),
}


@every_stack
@pytest.mark.parametrize("case", REFUSED)
def test_a_change_that_cannot_be_reconciled_is_refused_and_loses_nothing(tmp_path, stack, case):
    before, now, words = REFUSED[case]
    start(stack, tmp_path / "run", Script(**before), crash_after=3)
    with pytest.raises(REFUSALS, match=words):
        start(stack, tmp_path / "run", Script(**now))
    assert_same(
        start(stack, tmp_path / "run", Script(**before)).outcome(),
        start(stack, tmp_path / "whole", Script(**before)).outcome(),
    )


@and_a_wrapper
def test_moments_never_go_to_another_parameter(tmp_path, stack):
    start(stack, tmp_path / "run", Script(), crash_after=3)
    if stack in ("dcp by name", "dcp flat"):
        expected = start(stack, tmp_path / "whole", Script()).outcome()
        assert_same(start(stack, tmp_path / "run", Script(swapped)).outcome(), expected)
        return
    with pytest.raises(REFUSALS, match=r"has another parameter here than .*body.weight"):
        start(stack, tmp_path / "run", Script(swapped))


@pytest.mark.parametrize(
    ("stack", "hook"), [("trainer", "start"), ("trainer", "epoch"), ("lightning", "start")]
)
def test_a_hook_that_runs_again_does_not_freeze_what_training_unfroze(tmp_path, stack, hook):
    during = {hook: lambda s: freeze_body(s.model), 3: lambda s: s.model.requires_grad_(True)}
    for crash_after in (1, 3, 4, None):
        resumed = start(stack, tmp_path / "run", Script(during=during), crash_after)
    expected = start(stack, tmp_path / "whole", Script(during=during))
    assert_same(resumed.outcome(), expected.outcome())


def test_trainers_hook_for_an_epoch_changes_an_option_once(tmp_path):
    for crash_after in (1, 3, None):
        resumed = start(
            "trainer", tmp_path / "run", Script(during={"epoch": halve_lr}), crash_after
        )
    assert resumed.outcome()["lr"] == [0.005]


@pytest.mark.parametrize("stack", ["trainer", "lightning"])
def test_a_hook_that_the_script_has_gained_holds(tmp_path, stack):
    start(stack, tmp_path / "run", Script(), crash_after=2)
    for crash_after in (4, None):
        script = Script(during={"start": lambda s: freeze_body(s.model)})
        state = start(stack, tmp_path / "run", script, crash_after).outcome()["state"]
    assert (state["body.weight"]["step"], state["head.weight"]["step"]) == (2, STEPS)


@pytest.mark.parametrize("stack", ["plain", "trainer", "accelerate", "lightning"])
def test_a_schedule_that_the_script_has_dropped_leaves_the_scripts_lr(tmp_path, stack):
    start(stack, tmp_path / "run", Script(scheduler=warm_then_decay), crash_after=3)
    if stack == "trainer":  # It has a stand-in, whose state is another.
        resumed = start(stack, tmp_path / "run", Script(), skip=["sched"])
    else:
        resumed = start(stack, tmp_path / "run", Script())
    assert resumed.outcome()["lr"] == [0.01]


@pytest.mark.parametrize(
    ("stack", "path"), [("trainer", "optim"), ("lightning", "optimizer_states/0")]
)
def test_the_adapters_take_the_skip_that_a_refusal_advises(tmp_path, stack, path):
    before, now, _ = REFUSED["lr that was also set by hand"]
    start(stack, tmp_path / "run", Script(**before), crash_after=3)
    with pytest.raises(stillframe.MismatchError, match=f"skip=..{path}/param_groups/0/lr"):
        start(stack, tmp_path / "run", Script(**now))
    resumed = start(stack, tmp_path / "run", Script(**now), skip=[f"{path}/param_groups/0/lr"])
    assert (min(resumed.options), resumed.outcome()["lr"]) == (4, [0.5])


@pytest.mark.parametrize("stack", ["plain", "dcp", "dcp by name"])
def test_a_scheduler_that_training_replaced_is_never_resumed_as_the_first(tmp_path, stack):
    def replace(script):
        script.sched = script.state["sched"] = schedules.ExponentialLR(script.optim, 0.5)

    first = {"scheduler": partial(schedules.StepLR, step_size=1, gamma=0.9), "during": {3: replace}}
    start(stack, tmp_path / "run", Script(**first), crash_after=4)
    with pytest.raises(REFUSALS, match=r"replaced in mid-run.*Put that ExponentialLR|Missing key"):
        start(stack, tmp_path / "run", Script(**first))
    remedy = Script(scheduler=partial(schedules.ExponentialLR, gamma=0.5))
    expected = start(stack, tmp_path / "whole", Script(**first)).outcome()
    assert_same(start(stack, tmp_path / "run", remedy).outcome(), expected)


@pytest.mark.parametrize("stack", ["plain", "dcp"])
def test_an_optimizer_that_training_replaced_is_no_change_of_the_script(tmp_path, caplog, stack):
    def replace(script):
        script.optim = script.state["optim"] = adam(script.model, lr=0.5)

    expected = start(stack, tmp_path / "whole", Script(during={2: replace})).outcome()
    for crash_after in (3, 4, None):
        resumed = start(stack, tmp_path / "run", Script(during={2: replace}), crash_after)
    assert_same(resumed.outcome(), expected)
    assert "the script has changed" not in caplog.text


@pytest.mark.parametrize("stack", ["plain", "trainer", "accelerate", "lightning"])
def test_a_branch_goes_on_from_another_run_and_then_from_its_own(tmp_path, stack):
    case = MID_RUN["unfrozen"] | {"scheduler": cosine}
    expected = start(stack, tmp_path / "trunk", Script(**case)).outcome()
    steps = steps_in(tmp_path / "trunk")
    origin = {"start_from": tmp_path / "trunk", "start_step": STEPS - 1}
    branch = start(stack, tmp_path / "branch", Script(**case), **origin)
    assert list(branch.options) == [STEPS]
    assert_same(branch.outcome(), expected)
    assert steps_in(tmp_path / "trunk") == steps

    mistyped = origin | {"start_from": tmp_path / "trnk"}
    assert not start(stack, tmp_path / "branch", Script(**case), **mistyped).options
    with pytest.raises(stillframe.NotFoundError, match=r"nothing to start from.*trnk"):
        start(stack, tmp_path / "new", Script(**case), **mistyped)
    assert not (tmp_path / "trnk").exists()
