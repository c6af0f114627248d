"""Restoring PyTorch's modules, optimizers and data loaders in place."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from ._decode import Composite, Stored, rebuild
from ._torch_objects import module_state, unwrapped

if TYPE_CHECKING:
    from ._restore import Restore

_WRAPPER_NAMES = ("_orig_mod", "module")


def _bare_names(names: list[Any]) -> dict[str, Any]:
    return {
        ".".join(part for part in str(name).split(".") if part not in _WRAPPER_NAMES): name
        for name in names
    }


def _renamed(saved: dict[Any, Any], live: dict[Any, Any]) -> dict[Any, Any]:
    """The snapshot's entries under the live names, where only wrappers' prefixes differ."""
    theirs = _bare_names([name for name in saved if name not in live])
    ours = _bare_names([name for name in live if name not in saved])
    names = {theirs[bare]: ours[bare] for bare in theirs.keys() & ours.keys()}
    return {names.get(name, name): value for name, value in saved.items()}


def _plan_module(restore: "Restore", module: Any, saved: dict[Any, Any], path: str) -> None:
    module = unwrapped(module)
    live = module_state(module)
    saved = _renamed(saved, live)
    planned: dict[Any, Any] = {}
    for name in live | saved:
        where = f"{path}/{name}"
        if restore.skips(where):
            continue
        if name not in saved:
            restore.differs(where, "is not in the snapshot")
        elif name not in live:
            restore.differs(where, "is only in the snapshot")
        elif _takes_any_shape(name, live[name]):
            planned[name] = restore.adopt(live[name], saved[name], device="cpu")
        else:
            planned[name] = restore.fill(live[name], saved[name], where)

    def load() -> None:
        state = OrderedDict(restore.finished(planned))
        state._metadata = getattr(live, "_metadata", None)  # type: ignore[attr-defined]
        if len(planned) == len(live):
            module.load_state_dict(state)
        else:
            module.load_state_dict(state, strict=False)

    restore.afterwards(path, load)


def _takes_any_shape(name: Any, live: Any) -> bool:
    """Extra state, lazy parameters and empty buffers get their size when they are loaded."""
    return (
        not isinstance(live, torch.Tensor)
        or torch.nn.parameter.is_lazy(live)
        or str(name).endswith("_extra_state")
        or (live.numel() == 0 and not isinstance(live, torch.nn.Parameter))
    )


def _plan_parameter_state(
    restore: "Restore", parameter: torch.Tensor, live: Any, saved: dict[Any, Any]
) -> dict[Any, Any]:
    def plan(key: Any, value: Any) -> Any:
        current = live.get(key) if isinstance(live, dict) else None
        if not isinstance(value, (Stored, Composite)):
            return restore.adopt(current, value, device=parameter.device)
        on_host = isinstance(value, Stored) and value.device < 0 and value.shape == ()
        if current is None and isinstance(value, Stored) and _laid_out_unlike(parameter, value):
            # Fused optimizers need their state to lie in memory as the parameter does.
            current = torch.empty_like(parameter, dtype=getattr(torch, value.dtype, None))
        return restore.adopt(current, value, device="cpu" if on_host else parameter.device)

    planned: dict[Any, Any] = rebuild(saved, plan)
    return planned


def _laid_out_unlike(parameter: torch.Tensor, stored: Stored) -> bool:
    return stored.shape == tuple(parameter.shape) and stored.strides != parameter.stride()


def _plan_optimizer(restore: "Restore", optimizer: Any, saved: dict[Any, Any], path: str) -> None:
    ours = [len(group["params"]) for group in optimizer.param_groups]
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    if ours != theirs:
        restore.differs(path, f"has groups of {ours} parameters here, and {theirs} in the snapshot")
        return
    # Later versions of an optimizer add flags, but it always had its numeric options.
    missing = [
        option
        for option, value in optimizer.defaults.items()
        if type(value) in (int, float, tuple) and option not in saved["param_groups"][0]
    ]
    if missing:
        restore.differs(path, f"is another optimizer: the snapshot has no {', '.join(missing)}")
        return

    parameters = {
        number: parameter
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        for parameter, number in zip(group["params"], saved_group["params"], strict=True)
    }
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
        optimizer.load_state_dict(state)
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            _undo_conversions(optimizer, state, parameters)

    restore.afterwards(path, load)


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


def _plan_loader(restore: "Restore", loader: Any, saved: Any, path: str) -> None:
    planned = restore.adopt(None, saved)

    def load() -> None:
        loader.load_state_dict(restore.finished(planned))
        # This makes the iterator now. Made later, it would draw from the restored random state.
        loader.state_dict()

    restore.afterwards(path, load)


def planner_for(live: Any, saved: Any) -> Callable[..., None] | None:
    if isinstance(live, torch.nn.Module):
        return _plan_module
    if isinstance(live, torch.optim.Optimizer):
        usual = not isinstance(saved, dict) or {"state", "param_groups"} <= saved.keys()
        return _plan_optimizer if usual else None
    return _plan_loader if isinstance(live, DataLoader) else None
