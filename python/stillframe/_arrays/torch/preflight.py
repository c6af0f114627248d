"""Which of PyTorch's states can be read before training with no effect on it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.utils.data import DataLoader

from stillframe._arrays.torch.modules import module_state
from stillframe._arrays.torch.objects import unwrapped

Readers = Iterator[tuple[str, Callable[[], Any]]]

_WRAPPED = (DataLoader, torch.nn.Module, torch.optim.Optimizer, GradScaler)
_DEPTH_SEARCHED, _ITEMS_SEARCHED = 3, 64


def readers(value: Any, get: Callable[[], Any], path: str) -> Readers:
    if isinstance(value, torch.nn.Module):
        yield from _module_readers(unwrapped(value), path, "")
    elif isinstance(value, torch.optim.Optimizer):
        is_plain = type(value).state_dict is torch.optim.Optimizer.state_dict
        if is_plain and not getattr(value, "_optimizer_state_dict_pre_hooks", True):
            yield path, get
    elif isinstance(value, torch.optim.lr_scheduler.LRScheduler) or not _wraps(value, 0):
        yield path, get


def _wraps(value: Any, depth: int) -> bool:
    """Reading a loader starts its iterator, DCP's helpers step an optimizer, and a scaler waits."""
    if isinstance(value, _WRAPPED):
        return True
    inner = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", ())
    items = list(inner.values() if isinstance(inner, dict) else inner)[:_ITEMS_SEARCHED]
    return depth < _DEPTH_SEARCHED and any(_wraps(item, depth + 1) for item in items)


def _runs_code(module: Any) -> bool:
    """A hook or a method of its own may gather shards, or change what lies under it."""
    is_own = type(module).state_dict is not torch.nn.Module.state_dict or "state_dict" in vars(
        module
    )
    return bool(is_own or module._state_dict_hooks or module._state_dict_pre_hooks)


def _module_readers(module: Any, path: str, prefix: str) -> Readers:
    if not any(map(_runs_code, module.modules())):
        yield path, lambda: {f"{prefix}{key}": item for key, item in module_state(module).items()}
    elif not _runs_code(module):
        for name, child in module.named_children():
            yield from _module_readers(child, path, f"{prefix}{name}.")
