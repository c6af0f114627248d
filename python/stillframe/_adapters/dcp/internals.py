"""The private parts of PyTorch that the adapter uses, to find the objects behind a tree."""

import gc
import weakref
from itertools import compress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from stillframe._arrays.torch.objects import unwrapped

RATES = "_last_lr"  # the key that marks a scheduler's state
# Each kind of object, with an attribute that it has once it is fully built.
_KINDS = {torch.nn.Module: "_modules", torch.optim.Optimizer: "state", LRScheduler: "optimizer"}


def in_process() -> list[weakref.ref[Any]]:
    """Every model, optimizer and scheduler of the process that is no part of another."""
    everything = gc.get_objects()
    types = list(map(type, everything))
    kinds = {kind for kind in set(types) if issubclass(kind, tuple(_KINDS))}
    found = list(compress(everything, map(kinds.__contains__, types)))
    found = [f for f in found if any(isinstance(f, k) and n in vars(f) for k, n in _KINDS.items())]
    inner = {id(child) for each in found for child in _children(each)}
    return [weakref.ref(unwrapped(each)) for each in found if id(each) not in inner]


def _children(part: Any) -> Any:
    if isinstance(part, torch.nn.Module):
        return part._modules.values()
    return vars(part).get("_schedulers", ())


def address_of(value: Any) -> int:
    local = getattr(value, "_local_tensor", value)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return local.data_ptr() if is_plain else 0
