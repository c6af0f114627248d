"""ZeroRedundancyOptimizer, whose ranks each keep the state of some of the parameters.

Its state_dict() has to be gathered on one rank. So each rank saves what that would hold, with the
state of its own parameters alone, and says which those are.
"""

from itertools import chain
from typing import Any

from stillframe._binding.errors import unstorable
from stillframe._core.rank_differences import is_a
from stillframe._core.saved_optimizers import PARTITION, options_of
from stillframe._tree.encode import parameter_ids


def is_zero(value: Any) -> bool:
    return is_a(value, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def local_optimizer(optimizer: Any) -> Any:
    """The one that has this rank's state, which most optimizers are themselves."""
    return optimizer.optim if is_zero(optimizer) else optimizer


def refuse_unreachable(optimizer: Any, path: str) -> None:
    if is_zero(optimizer) and optimizer._overlap_with_ddp:
        raise unstorable(
            path,
            "with overlap_with_ddp=True, ZeroRedundancyOptimizer steps during the backward pass "
            "and skips its first steps after every start. Pass overlap_with_ddp=False",
        )
    for name, inner in vars(optimizer).items():
        if is_zero(inner):
            raise unstorable(
                path,
                f"it would ask the ZeroRedundancyOptimizer inside it for a gathered state. Put its "
                f".{name} in the state",
            )


def numbering(groups: list[list[int]], own: list[list[int]]) -> tuple[list[list[int]], list[int]]:
    """From the parameters' ids: each group's numbers, and those of this rank's parameters."""
    numbers = {which: number for number, which in enumerate(chain.from_iterable(groups))}
    by_group = [[numbers[which] for which in group] for group in groups]
    return by_group, [numbers[which] for which in chain.from_iterable(own)]


def own_numbers(optimizer: Any) -> list[int]:
    return numbering(parameter_ids(optimizer), parameter_ids(local_optimizer(optimizer)))[1]


def widened(zero: Any, local_state: Any, numbers: Any, path: str) -> dict[str, Any]:
    """What a rank saves, from its local optimizer's state_dict() and from numbering()."""
    kind = type(zero.optim)
    if set(local_state) != {"state", "param_groups"}:
        raise unstorable(
            path,
            f"{kind.__name__} keeps state that belongs to no parameter. In place of the "
            "ZeroRedundancyOptimizer, put its .optim and its .param_groups in the state",
        )
    by_group, own = numbers
    # A scheduler changes the outer groups, and a new group's defaults are only in the local ones.
    groups = zip(local_state["param_groups"], zero.param_groups, by_group, strict=True)
    return {
        "state": {own[number]: state for number, state in local_state["state"].items()},
        "param_groups": [local | outer | {"params": params} for local, outer, params in groups],
        PARTITION: {"class": f"{kind.__module__}.{kind.__qualname__}", "params": own},
    }


def live_state(zero: Any, path: str) -> dict[str, Any]:
    numbers = numbering(parameter_ids(zero), parameter_ids(zero.optim))
    return widened(zero, zero.optim.state_dict(), numbers, path)


def narrowed(zero: Any, groups: list[list[Any]], saved: Any) -> tuple[list[list[Any]], Any]:
    """This rank's share of the groups that it is to have, and of their saved state."""
    own = [group["params"] for group in zero.optim.param_groups]
    if len(groups) > len(own):
        # Nothing may change before the read, so a likeness of it deals the added groups out.
        likeness = object.__new__(type(zero))
        vars(likeness).update(vars(zero), _partition_parameters_cache=[])
        likeness.param_groups = [{"params": members} for members in groups]
        own = [group["params"] for group in likeness._partition_parameters()[zero.rank]]
    numbers = chain.from_iterable(group["params"] for group in saved["param_groups"])
    states = {
        id(parameter): saved["state"].get(number)
        for parameter, number in zip(chain.from_iterable(groups), numbers, strict=True)
    }
    ids = [list(map(id, members)) for members in own]
    return own, {
        "state": {
            number: states[which]
            for number, which in enumerate(chain.from_iterable(ids))
            if states[which] is not None
        },
        "param_groups": [
            group | {"params": params}
            for group, params in zip(saved["param_groups"], numbering(ids, [])[0], strict=True)
        ],
    }


def take_local_options(zero: Any) -> None:
    """Its next step copies the outer groups' options over the local ones."""
    for outer, local in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        outer.update(options_of(local))
