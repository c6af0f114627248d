"""Restoring a PyTorch optimizer in place."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from ._decode import Composite, Stored, rebuild
from ._torch_shards import empty_state, is_dtensor

if TYPE_CHECKING:
    from ._restore import Restore

# In PyTorch's own optimizers these have their parameter's shape.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def _plan_parameter_state(
    restore: "Restore", parameter: torch.Tensor, live: Any, saved: dict[Any, Any]
) -> dict[Any, Any]:
    def plan(key: Any, value: Any) -> Any:
        current = live.get(key) if isinstance(live, dict) else None
        if not isinstance(value, (Stored, Composite)):
            return restore.adopt(current, value, device=parameter.device)
        on_host = isinstance(value, Stored) and value.device < 0 and value.shape == ()
        if current is None and isinstance(value, Stored) and is_dtensor(type(parameter)):
            current = empty_state(parameter, value)
        elif current is None and isinstance(value, Stored) and _laid_out_unlike(parameter, value):
            # Fused optimizers need their state to lie in memory as the parameter does.
            current = torch.empty_like(parameter, dtype=getattr(torch, value.dtype, None))
        return restore.adopt(current, value, device="cpu" if on_host else parameter.device)

    planned: dict[Any, Any] = rebuild(saved, plan)
    return planned


def _laid_out_unlike(parameter: torch.Tensor, stored: Stored) -> bool:
    alike = stored.global_shape is None and stored.strides == parameter.stride()
    return stored.whole_shape == tuple(parameter.shape) and not alike


def _why_not(optimizer: Any, saved: dict[Any, Any], saved_class: str | None) -> str | None:
    ours = [len(group["params"]) for group in optimizer.param_groups]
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
    restore: "Restore", ours: list[torch.Tensor], theirs: list[Stored | None], path: str
) -> None:
    """The model restores by name, and its optimizer by position. The two must agree."""
    for position, (parameter, stored) in enumerate(zip(ours, theirs, strict=False)):
        if stored and not restore.is_free(parameter, stored):
            restore.differs(path, f"has another parameter here than {stored.name}, at {position}")


def _check_moments(restore: "Restore", parameter: torch.Tensor, state: Any, path: str) -> None:
    """A fused kernel would run past the end of a moment that is too small."""
    for moment in map(state.get, _MOMENTS):
        if isinstance(moment, Stored) and moment.whole_shape != tuple(parameter.shape):
            shapes = f"{list(parameter.shape)} here, and {list(moment.whole_shape)} in the snapshot"
            restore.differs(path, f"belongs to a parameter that is {shapes}")


def plan_optimizer(restore: "Restore", optimizer: Any, saved: dict[Any, Any], path: str) -> None:
    saved_class, saved_parameters = restore.optimizer_record(path)
    if problem := _why_not(optimizer, saved, saved_class):
        restore.differs(path, problem)
        return
    in_order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    restore.check_last(lambda: _check_parameters(restore, in_order, saved_parameters, path))
    parameters = {
        number: parameter
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        for parameter, number in zip(group["params"], saved_group["params"], strict=True)
    }
    if _is_pytorchs(type(optimizer).__module__):
        for number in parameters.keys() & saved["state"].keys():
            where = f"{path}/state/{number}"
            _check_moments(restore, parameters[number], saved["state"][number], where)
    live = optimizer.state_dict()
    planned = {
        key: restore.adopt(live.get(key), value) for key, value in saved.items() if key != "state"
    }
    planned["state"] = rebuild(
        saved["state"],
        lambda number, value: (
            _plan_parameter_state(restore, parameters[number], live["state"].get(number), value)
            if number in parameters
            else restore.adopt(live["state"].get(number), value)
        ),
    )

    def load() -> None:
        state = restore.finished(planned)
        if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
            optimizer.load_state_dict(state)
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
