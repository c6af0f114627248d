"""Restoring a PyTorch optimizer in place."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from stillframe._arrays.torch import partitioned
from stillframe._arrays.torch.dtensor import empty_state, is_dtensor
from stillframe._arrays.torch.param_groups import arrange, named, set_groups
from stillframe._arrays.torch.script.options import options_of
from stillframe._core.saved_optimizers import PARTITION, without_partition
from stillframe._core.stages import Stages
from stillframe._tree.decode import Stored, rebuild
from stillframe._tree.encode import parameter_ids
from stillframe._tree.matching import memory_of
from stillframe._tree.three_way import edited

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

# In PyTorch's own optimizers these have their parameter's shape.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")
_NEEDS_STATE = {"Adam": ("amsgrad",), "AdamW": ("amsgrad",), "RMSprop": ("centered", "momentum")}


def _plan_parameter_state(
    restore: "Restore", parameter: Any, earlier: Any, group: Any, live: Any, saved: dict[Any, Any]
) -> dict[Any, Any]:
    """`earlier` is the parameter as it was stored, if it was."""

    def plan(key: Any, value: Any) -> Any:
        current = live.get(key) if isinstance(live, dict) else None
        if isinstance(value, Stored):
            on_host = value.device < 0 and value.shape == ()
            current = _place_for(value, current, parameter, earlier, group)
        else:
            on_host = isinstance(value, torch.Tensor) and value.is_cpu and value.ndim == 0
        return restore.adopt(current, value, device="cpu" if on_host else parameter.device)

    planned: dict[Any, Any] = rebuild(saved, plan)
    return planned


def _place_for(stored: Stored, current: Any, parameter: Any, earlier: Any, group: Any) -> Any:
    """The tensor to fill. None for a new one with the saved strides, by which matmuls round."""
    if is_lazy(parameter):
        return None
    if is_dtensor(type(parameter)):
        return empty_state(parameter, stored) if current is None else current
    # Fused optimizers need their state to lie in memory as the parameter does.
    follows = group.get("fused") or (earlier and earlier.strides == stored.strides)
    if stored.whole_shape == tuple(parameter.shape) and (follows or stored.global_shape):
        if current is None and (stored.global_shape or stored.strides != parameter.stride()):
            return torch.empty_like(parameter, dtype=getattr(torch, stored.dtype, None))
        return current
    is_plain = type(current) is torch.Tensor and current.layout == torch.strided
    is_other = is_plain and current.numel() > 1 and current.stride() != stored.strides
    return None if is_other and not group.get("capturable") else current


def _why_not(optimizer: Any, ours: list[int], saved: Any, saved_class: str | None) -> str | None:
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    if ours != theirs:
        return f"has groups of {ours} parameters here, and {theirs} in the snapshot"
    our_class = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
    if saved_class and _is_pytorchs(saved_class) and _is_pytorchs(our_class):
        names = [name.rpartition(".")[2] for name in (our_class, saved_class)]
        if names[0] != names[1]:
            return f"is another optimizer: {names[0]} here, and {names[1]} in the snapshot"
    # Later versions of an optimizer add flags, but it always had its numeric options.
    missing = [
        option
        for option, value in optimizer.defaults.items()
        if type(value) in (int, float, tuple) and option not in saved["param_groups"][0]
    ]
    if missing:
        return f"is another optimizer: the snapshot has no {', '.join(missing)}"
    if optimizer.defaults.get("capturable") and len(optimizer.state) > len(saved["state"]):
        return "has state here that a CUDA graph may hold, and that the snapshot lacks"
    return None


def _is_pytorchs(class_name: str) -> bool:
    return class_name.startswith("torch.optim.")


def _check_parameters(
    restore: "Restore", ours: list[Any], theirs: list[Any], record: list[Any], path: str
) -> None:
    """The model restores by name, and its optimizer by position. The two must agree."""
    for position, (parameter, other, stored) in enumerate(zip(ours, theirs, record, strict=False)):
        is_another = other is not None and other is not parameter
        if is_another and not is_lazy(other) and not is_lazy(parameter):
            is_another = memory_of(other) != memory_of(parameter)
        if isinstance(stored, Stored) and not is_lazy(parameter):
            is_another |= not restore.is_free(parameter, stored)
        if is_another:
            name = getattr(stored, "name", stored)
            restore.differs(path, f"has another parameter here than {name}, at {position}")


def _check_moments(restore: "Restore", parameter: Any, state: Any, path: str) -> None:
    """A fused kernel would run past the end of a moment that is too small."""
    for moment in () if is_lazy(parameter) else map(state.get, _MOMENTS):
        shape = moment.whole_shape if isinstance(moment, Stored) else getattr(moment, "shape", None)
        if shape is not None and tuple(shape) != tuple(parameter.shape):
            shapes = f"{list(parameter.shape)} here, and {list(shape)} in the snapshot"
            restore.differs(path, f"belongs to a parameter that is {shapes}")


def _with_options(restore: "Restore", optimizer: Any, saved: Any, path: str) -> Any:
    """Flags such as `fused` decide where load_state_dict() puts the state."""
    if not restore.resumes:
        groups = zip(saved["param_groups"], options_of(optimizer.param_groups), strict=True)
        return saved | {"param_groups": [own | {"params": g["params"]} for g, own in groups]}
    for change in restore.edits.get(path, ()):
        if isinstance(change.now, bool):
            saved = edited(saved, ("param_groups", *change.keys), change.now)
    return saved


def check_new_options(restore: "Restore", optimizer: Any, edits: list[Any], path: str) -> None:
    """PyTorch makes such state only at a parameter's first step."""
    needs = _NEEDS_STATE.get(type(partitioned.local_optimizer(optimizer)).__name__, ())
    for change in edits:
        if (option := change.keys[1]) in needs and change.now and not change.saved:
            restore.conflicts(
                f"the script has turned on {option} in {path}, whose saved state lacks what that "
                "needs",
                f"{path}/state",
            )


def _with_all_state(
    restore: "Restore", optimizer: Any, saved: Any, theirs: list[Any], path: str
) -> Any:
    """A rank that has the same parameters as it saved reads no other rank's part."""
    if PARTITION not in saved:
        return saved
    ours = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    is_as_saved = (
        len(optimizer.param_groups) == len(saved["param_groups"])
        and all(other is None or other is own for own, other in zip(ours, theirs, strict=False))
        and saved[PARTITION]["params"] == partitioned.own_numbers(optimizer)
    )
    if is_as_saved or restore.leaves(f"{path}/state"):
        return without_partition(saved)
    return Stages(restore.reading).completed(saved, path)


def plan_optimizer(restore: "Restore", optimizer: Any, saved: dict[Any, Any], path: str) -> None:
    record: list[Any]
    saved_class, record = restore.optimizer_record(path)
    saved_class = saved[PARTITION]["class"] if PARTITION in saved else saved_class
    local = partitioned.local_optimizer(optimizer)
    names = restore.beside.get(path, {}).get("parameters")
    if names and not (record and all(record)):
        record = list(chain.from_iterable(names))
    theirs = named(restore, [s.name if isinstance(s, Stored) else s for s in record])
    earlier = {id(p): s for p, s in zip(theirs, record, strict=True) if isinstance(s, Stored)}
    saved = _with_all_state(restore, optimizer, saved, theirs, path)
    if local is not optimizer:
        saved = without_partition(
            restore.spliced(partitioned.live_state(optimizer, path), saved, path)
        )
    keeps_groups = restore.leaves(f"{path}/param_groups")
    arranged = None if keeps_groups else arrange(restore, optimizer, saved, theirs, path)
    groups, saved = arranged or ([group["params"] for group in optimizer.param_groups], saved)
    if problem := _why_not(local, list(map(len, groups)), saved, saved_class):
        restore.differs(path, problem)
        return
    if not arranged and not restore.leaves(f"{path}/state"):
        _check_parameters(restore, list(chain.from_iterable(groups)), theirs, record, path)
    saved = _with_options(restore, optimizer, saved, path)
    ours = parameter_ids(optimizer)
    if local is not optimizer and [list(map(id, group)) for group in groups[: len(ours)]] != ours:
        restore.differs(path, "has other groups here than in the snapshot, and cannot change them")
        return

    def regroup(saved_groups: list[dict[Any, Any]]) -> None:
        if arranged:
            set_groups(optimizer, groups, saved_groups)

    if local is optimizer:
        _plan_state(restore, optimizer, groups, saved, earlier, path, regroup)
    else:
        own_groups, own = partitioned.narrowed(optimizer, groups, saved)
        _plan_state(restore, local, own_groups, own, earlier, path, regroup)
        restore.afterwards(path, lambda: partitioned.take_local_options(optimizer))


def _plan_state(
    restore: "Restore",
    optimizer: Any,
    groups: list[list[Any]],
    saved: dict[Any, Any],
    earlier: dict[int, Stored],
    path: str,
    regroup: Callable[[Any], None],
) -> None:
    """`groups` has the parameters that the optimizer is to have, once regroup() has run."""
    members = {
        number: (parameter, saved_group)
        for group, saved_group in zip(groups, saved["param_groups"], strict=True)
        for parameter, number in zip(group, saved_group["params"], strict=True)
    }
    parameters = {number: parameter for number, (parameter, _) in members.items()}
    if _is_pytorchs(type(optimizer).__module__):
        for number in parameters.keys() & saved["state"].keys():
            where = f"{path}/state/{number}"
            _check_moments(restore, parameters[number], saved["state"][number], where)
    live = optimizer.state_dict()
    live_numbers = {
        id(parameter): number
        for group, live_group in zip(optimizer.param_groups, live["param_groups"], strict=False)
        for parameter, number in zip(group["params"], live_group["params"], strict=False)
    }

    def plan_state(number: Any, value: Any) -> Any:
        if number not in members:
            return restore.adopt(live["state"].get(number), value)
        parameter, group = members[number]
        current, stored = (
            live["state"].get(live_numbers.get(id(parameter))),
            earlier.get(id(parameter)),
        )
        return _plan_parameter_state(restore, parameter, stored, group, current, value)

    planned = {
        key: restore.adopt(live.get(key), value) for key, value in saved.items() if key != "state"
    }
    planned["state"] = rebuild(saved["state"], plan_state)

    def load() -> None:
        state = restore.finished(planned)
        regroup(state["param_groups"])
        if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
            states = {parameters[n]: dict(v) for n, v in state["state"].items() if n in parameters}
            optimizer.load_state_dict(state)
            undo_rounding(optimizer, states)
            return
        # Where PyTorch has this, it warns of conversions that are made without it.
        with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)():
            optimizer.load_state_dict(_without_what_is_converted(optimizer, state, parameters))
        _undo_conversions(optimizer, state, parameters)

    restore.afterwards(path, load)


def _without_what_is_converted(optimizer: Any, state: Any, parameters: dict[Any, Any]) -> Any:
    """Empties the tensors that load_state_dict() would copy, which a full GPU has no room for."""
    kinds = ("pre", "post")
    if any(getattr(optimizer, f"_optimizer_load_state_dict_{kind}_hooks", ()) for kind in kinds):
        return state

    def lighten(number: Any, values: Any) -> Any:
        def is_converted(value: Any) -> bool:
            plain = type(value) is torch.Tensor and value.ndim > 0
            return plain and value.dtype != parameters[number].dtype

        return rebuild(
            values,
            lambda key, value: (
                value.new_empty(0)
                if number in parameters and key != "step" and is_converted(value)
                else value
            ),
        )

    return state | {"state": rebuild(state["state"], lighten)}


def undo_rounding(optimizer: Any, states: dict[Any, Any]) -> None:
    """Puts back those of each parameter's tensors that loading has cast to its dtype."""
    for parameter, values in states.items():
        loaded = optimizer.state.get(parameter, {})
        for key, value in values.items():
            now = loaded.get(key)
            is_alike = (
                type(now) is type(value) and torch.is_tensor(now) and now.shape == value.shape
            )
            if is_alike and now.dtype == parameter.dtype != value.dtype:
                loaded[key] = value.to(now.device)


def _undo_conversions(optimizer: Any, state: Any, parameters: dict[Any, torch.Tensor]) -> None:
    """load_state_dict() rounds state to the parameter's dtype, and copies the groups' tensors."""
    for number, values in state["state"].items():
        if number not in parameters:
            continue
        loaded = optimizer.state[parameters[number]]
        for key, value in values.items():
            if not isinstance(value, torch.Tensor):
                loaded[key] = value
            elif isinstance(loaded.get(key), torch.Tensor) and key != "step":
                loaded[key] = value.to(loaded[key].device)
    for group, saved_group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update({key: value for key, value in saved_group.items() if key != "params"})
