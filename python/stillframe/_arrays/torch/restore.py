"""Restoring PyTorch's modules in place."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from stillframe._arrays.torch.loaders.position import plan_loader
from stillframe._arrays.torch.modules import module_state
from stillframe._arrays.torch.objects import unwrapped
from stillframe._arrays.torch.optimizer import plan_optimizer
from stillframe._arrays.torch.partitioned import is_zero
from stillframe._arrays.torch.script.layers import under_live_names
from stillframe._tree.decode import Stored
from stillframe._tree.matching import without_wrappers

if TYPE_CHECKING:
    from stillframe._core.restore import Restore


def _bare_names(names: list[Any]) -> dict[str, Any]:
    return {without_wrappers(name): name for name in names}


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
    if record := restore.beside.get(path):
        saved = under_live_names(saved, live, record.get("pruned", ()))
    planned: dict[Any, Any] = {}
    grown: list[str] = []
    # A safetensors file has a tied tensor under only one of its names.
    filled = {id(live[name]) for name in live.keys() & saved.keys()}
    for name in live | saved:
        where = f"{path}/{name}"
        if restore.skips(where, live.get(name)):
            continue
        if name not in saved:
            if not (isinstance(live[name], torch.Tensor) and id(live[name]) in filled):
                restore.differs(where, "is not in the snapshot")
        elif _has_grown(module, name, live.get(name), saved[name]):
            planned[name] = restore.adopt(
                None, saved[name], getattr(live.get(name), "device", None)
            )
            grown.append(name)
        elif name not in live:
            restore.differs(where, "is only in the snapshot")
        elif str(name).endswith("_extra_state"):
            extra = restore.spliced(live[name], saved[name], where)
            planned[name] = restore.anew(live[name], extra, where)
        elif saved[name] is live[name]:
            planned[name] = live[name]
        elif _is_metrics(module, name):
            planned[name] = restore.adopt(None, saved[name], _owner(module, name).device)
        elif _takes_any_shape(live[name]) or _resizes_itself(module, name, live[name], saved[name]):
            planned[name] = restore.adopt(live[name], saved[name], device="cpu")
        else:
            planned[name] = restore.fill(live[name], saved[name], where)

    def load() -> None:
        state = OrderedDict(restore.finished(planned))
        state._metadata = getattr(live, "_metadata", None)  # type: ignore[attr-defined]
        for name in grown:
            setattr(_owner(module, name), name.rpartition(".")[2], state[name])
        # bitsandbytes saves a 4-bit weight's scales under keys that it cannot load. They have been
        # filled in place, but for these, which are copies.
        packed = [name for name in state if ".quant_state.bitsandbytes__" in str(name)]
        if len(planned) == len(live) and not packed:
            module.load_state_dict(state)
        else:
            module.load_state_dict(state, strict=False)
        now = module_state(module) if packed else {}
        if other := [name for name in packed if not torch.equal(now[name], state[name])]:
            raise ValueError(f"{other[0]} differs. Quantise the same base model in the same way")

    restore.afterwards(path, load)


def _takes_any_shape(live: Any) -> bool:
    """Lazy parameters and empty buffers get their size when they are loaded."""
    return (
        not isinstance(live, torch.Tensor)
        or torch.nn.parameter.is_lazy(live)
        or (live.numel() == 0 and not isinstance(live, torch.nn.Parameter))
    )


def _has_grown(module: Any, name: Any, live: Any, saved: Any) -> bool:
    """Whether it is a buffer that begins as None or empty, and that training has filled."""
    if not isinstance(saved, Stored) or not (live is None or _takes_any_shape(live)):
        return False
    owner, own = _owner(module, name), str(name).rpartition(".")[2]
    if owner is None or own not in owner._buffers or torch.nn.parameter.is_lazy(live):
        return False
    # A norm of PyTorch's has None for the statistics that the script has turned off.
    return type(owner)._load_from_state_dict is torch.nn.Module._load_from_state_dict


def _owner(module: Any, name: Any) -> Any:
    try:
        return module.get_submodule(str(name).rpartition(".")[0])
    except AttributeError:
        return None


def _is_metrics(module: Any, name: Any) -> bool:
    """A persistent metric gives copies of its state, which may change its shape and dtype."""
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    owner = metric and _owner(module, name)
    return bool(metric and isinstance(owner, metric) and name.rpartition(".")[2] in owner._defaults)


def _resizes_itself(module: Any, name: Any, live: torch.Tensor, saved: Any) -> bool:
    """Modules that load in their own way may fit a tensor to the saved one, as observers do."""
    if not isinstance(saved, Stored) or saved.whole_shape == tuple(live.shape):
        return False
    if (owner := _owner(module, name)) is None:
        return False
    loader = type(owner)._load_from_state_dict
    return not isinstance(live, torch.nn.Parameter) and not loader.__module__.startswith(
        "torch.nn."
    )


def skips_by_name(live: Any) -> bool:
    return isinstance(live, torch.nn.Module) or is_zero(live)


def planner_for(live: Any, saved: Any) -> Callable[..., None] | None:
    if isinstance(live, torch.nn.Module):
        return _plan_module
    if isinstance(live, torch.optim.Optimizer):
        usual = not isinstance(saved, dict) or {"state", "param_groups"} <= saved.keys()
        return plan_optimizer if usual else None
    return plan_loader if isinstance(live, DataLoader) else None
