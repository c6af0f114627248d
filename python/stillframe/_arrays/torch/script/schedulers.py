"""What a scheduler would have made of an optimizer's options, worked out on copies."""

import copy
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stillframe._tree.fingerprint import fingerprint
from stillframe._tree.matching import contents
from stillframe._tree.three_way import settings

_MAX_STEPS = 10**7
_MAX_WRAPPERS = 4


def inner_scheduler(value: Any) -> Any:
    """Accelerate's wrappers have the state of the one in them."""
    is_wrapper = type(value).__name__ in ("AcceleratedScheduler", "DeepSpeedSchedulerWrapper")
    return value.scheduler if is_wrapper else value


def driven_by(scheduler: Any) -> Any:
    """The optimizer whose options it sets. None if this is no scheduler."""
    found = inner_scheduler(scheduler)
    kind = type(found)
    # One that is written by hand has a step(), but cannot stand in for its optimizer.
    only_steps = hasattr(kind, "step") and not hasattr(kind, "zero_grad")
    if not only_steps and "sched" not in f"{kind.__module__}.{kind.__name__}".lower():
        return None
    optimizer = None
    for _ in range(_MAX_WRAPPERS):
        found = getattr(found, "__dict__", {}).get("optimizer")
        optimizer = found if isinstance(found, torch.optim.Optimizer) else optimizer
    return optimizer


def code_of(scheduler: Any) -> list[Any]:
    """What decides its values and is not in its state."""
    own = vars(inner_scheduler(scheduler))
    functions = [*own.get("lr_lambdas", ()), own.get("_scale_fn_custom")]
    return [
        type(inner_scheduler(scheduler)).__name__,
        fingerprint(functions),
        *map(code_of, own.get("_schedulers", ())),
    ]


def classes_in(code: list[Any]) -> list[Any]:
    return [code[0], *map(classes_in, code[2:])]


def steps_of(state: Any) -> int | None:
    if not isinstance(state, dict):
        return None
    if "last_epoch" not in state and state.get("_schedulers"):
        return steps_of(state["_schedulers"][0])
    steps = state.get("last_epoch")
    return steps if type(steps) is int else None


def replay(
    schedulers: list[Any], states: list[Any], groups: list[Any], steps: list[int | None]
) -> tuple[list[Any], list[Any]] | None:
    """The states and the groups' options, once the schedulers have gone from these to `steps`.

    None if their values depend on more than a count.
    """
    starts = list(map(steps_of, states))
    counts = {
        None if None in (start, end) else end - start  # type: ignore[operator]
        for start, end in zip(starts, steps, strict=True)
    }
    count = counts.pop() if counts else 0
    if counts or count is None or not 0 <= count <= _MAX_STEPS:
        return None
    if not all(map(_follows_a_count, map(inner_scheduler, schedulers))):
        return None
    optimizer = SimpleNamespace(param_groups=copy.deepcopy(groups), step=None)
    twins = [_twin(inner_scheduler(scheduler), optimizer) for scheduler in schedulers]
    for twin, state in zip(twins, states, strict=True):
        # A dict could not stand in for a config or a record.
        own = {key: item for key, item in vars(twin).items() if contents(item) is not None}
        twin.load_state_dict(copy.deepcopy(state))
        vars(twin).update(own)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(count):
            for twin in twins:
                twin.step()
    return [settings(twin.state_dict()) for twin in twins], settings(optimizer.param_groups)


def _follows_a_count(scheduler: Any) -> bool:
    own = vars(scheduler)
    return (
        isinstance(scheduler, LRScheduler)
        and not isinstance(scheduler, ReduceLROnPlateau)
        # A copy would step the very scheduler that the original wraps.
        and not any(isinstance(value, LRScheduler) for value in own.values())
        and all(map(_follows_a_count, own.get("_schedulers", ())))
    )


def _twin(scheduler: Any, optimizer: Any) -> Any:
    twin = object.__new__(type(scheduler))
    own = vars(twin)
    own.update(vars(scheduler), optimizer=optimizer)
    if "_schedulers" in own:
        own["_schedulers"] = [_twin(inner, optimizer) for inner in own["_schedulers"]]
    # Loading a state writes into those that are objects.
    if "lr_lambdas" in own:
        own["lr_lambdas"] = list(map(copy.copy, own["lr_lambdas"]))
    if "_scale_fn_custom" in own:
        own["_scale_fn_custom"] = copy.copy(own["_scale_fn_custom"])
    return twin
