"""Tells, at little cost and with no wait for the GPU, whether tensors have changed since a step.

PyTorch counts the writes to a tensor, but not those through .data or by a CUDA graph. Those reach
nearly all of the weights, so a few samples show them.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, compress, count, islice
from operator import attrgetter, ne
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from stillframe._arrays.torch import scaler
from stillframe._arrays.torch.buffers import same_bits
from stillframe._arrays.torch.deepspeed.internals import has_partitioned_any, local_part
from stillframe._arrays.torch.fsdp import reshard_modules
from stillframe._arrays.torch.loaders import position
from stillframe._arrays.torch.metrics import running_state
from stillframe._arrays.torch.objects import unwrapped
from stillframe._arrays.torch.partitioned import local_optimizer
from stillframe._core.outlines import Outlines

_TENSORS_SAMPLED = 8
_FEWEST_SAMPLED = 2  # on a GPU, which may be idle meanwhile
_STATES_WATCHED = 16  # of an optimizer, whose steps and loads reach them all
_WHOLE_ITEMS = 2**14
_ITEMS_SAMPLED = 4096  # of a larger tensor
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_version, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")


def weights_of(value: Any, outlines: Outlines) -> list[Any] | None:
    """A module's parameters or an optimizer's state, and else None."""
    if isinstance(value, torch.nn.Module):
        parameters: list[Any] = outlines.of(unwrapped(value)).parameters
        return list(map(local_part, parameters)) if has_partitioned_any() else parameters
    if not isinstance(value, torch.optim.Optimizer):
        return None
    value = local_optimizer(value)
    watched = islice(value.state.values(), 0, None, len(value.state) // (_STATES_WATCHED + 1) + 1)
    found = chain.from_iterable(state.values() for state in watched if isinstance(state, dict))
    return [item for item in found if type(item) in _PLAIN or isinstance(item, torch.Tensor)]


def outline_of(value: Any, outlines: Outlines) -> Any:
    """After weights_of(). None for an optimizer."""
    return outlines.known.get(id(unwrapped(value)))


def reshard(outlines: Outlines) -> None:
    for outline in outlines.known.values():
        reshard_modules(outline.modules)


def copy_of_metric(metric: Any) -> dict[str, Any]:
    """Lists only grow, and tensors are updated in place."""
    return {
        name: copy_of(value) if isinstance(value, torch.Tensor) else copy.copy(value)
        for name, value in running_state(metric).items()
    }


def copy_of_scale(value: Any) -> dict[str, Any]:
    """The attributes that a GradScaler's update() changes, and nothing for other values."""
    if not isinstance(value, GradScaler):
        return {}
    live = {name: vars(value).get(name) for name in scaler.NUMBERS}
    return {name: copy_of(tensor) for name, tensor in live.items() if tensor is not None}


def reader_of(value: Any, get: Callable[[], Any]) -> Callable[[], Any] | None:
    """None for a GradScaler, whose state_dict() waits for the GPU."""
    if position.is_stateful_loader(type(value)):
        return partial(position.state_of, value)
    return None if hasattr(value, "_per_optimizer_states") else get


def may_be_weights(tensor: torch.Tensor, few_bytes: int) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return True
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.nbytes > few_bytes


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _mark(tensor: torch.Tensor) -> tuple[int, int]:
    """Sparse, lazy and inference tensors lack an address or a count."""
    version = address = 0
    with suppress(RuntimeError, ValueError):
        version = tensor._version
    with suppress(RuntimeError, ValueError):
        address = tensor.data_ptr()
    return version, address


def _marks(tensors: list[Any]) -> tuple[list[int], list[int]]:
    """Two lists, since a pair for each tensor would set off the garbage collector."""
    try:
        return list(map(_version, tensors)), list(map(torch.Tensor.data_ptr, tensors))
    except (RuntimeError, ValueError):
        marks = list(map(_mark, tensors))
        return [version for version, _ in marks], [address for _, address in marks]


def _sample(whole: torch.Tensor) -> torch.Tensor | None:
    tensor: torch.Tensor = getattr(whole, "_local_tensor", whole)
    if type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_meta:
        return None
    if tensor.is_nested or tensor.is_quantized or not tensor.untyped_storage().nbytes():
        return None
    # Only whole runs of memory: any other copy on a GPU is a kernel, whose first use waits for
    # all that is queued, and so may deadlock behind a collective.
    if not tensor.is_contiguous():
        tensor = tensor.permute(tensor.dim_order())
    while not tensor.is_contiguous():
        tensor = tensor[0]
    items = tensor.numel()
    if items <= _WHOLE_ITEMS:
        return tensor.clone()
    middle = tensor.storage_offset() + items // 2
    return tensor.as_strided((_ITEMS_SAMPLED,), (1,), middle).clone()


class ChangeDetector:
    def __init__(self, tensors: list[Any], known: list[bool] | None = None) -> None:
        """`known` is each one's requires_grad, if the caller has read that."""
        self._marks = _marks(tensors)
        flags = list(map(_requires_grad, tensors)) if known is None else known
        trained = range(len(flags)) if all(flags) else list(compress(count(), flags))
        among = trained or range(len(tensors))
        # An optimizer's state has no gradient. It moves with the parameters, so a few samples do.
        most = _TENSORS_SAMPLED if trained and tensors[0].is_cpu else _FEWEST_SAMPLED
        with torch.no_grad():
            self._samples = {
                at: _sample(tensors[at]) for at in among[:: (len(among) - 1) // most + 1]
            }

    def finds_unchanged(self, tensors: list[Any]) -> bool:
        if len(tensors) != len(self._marks[0]):
            return False
        with torch.no_grad():
            if not all(
                same_bits(found, _sample(tensors[at])) for at, found in self._samples.items()
            ):
                return False
        earlier, now = (zip(*marks, strict=True) for marks in (self._marks, _marks(tensors)))
        written = set(compress(count(), map(ne, earlier, now)))
        sampled = {at: found for at, found in self._samples.items() if found is not None}
        whole = {at for at, found in sampled.items() if found.numel() == tensors[at].numel()}
        # All of them written, and all as they were: they were swapped out and back, or moved.
        return written <= whole or (len(sampled) > 1 and written >= sampled.keys())
