"""What a training step that was cut short leaves behind, and no snapshot replaces."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from stillframe._arrays.torch.deepspeed.internals import is_engine, is_within_step
from stillframe._arrays.torch.deepspeed.model import cannot_forget_batches
from stillframe._arrays.torch.deepspeed.optimizer import ZeroOptimizer
from stillframe._arrays.torch.fsdp import forget_unreduced
from stillframe._tree.matching import children


def forget_unfinished_step(parts: Sequence[Any], spared: Sequence[Any] = ()) -> None:
    """`parts` may be tensors, modules, optimizers and scalers.

    What is in `spared` keeps its gradient, unless it is one of `parts`. A gradient that is one of
    them has been restored, and stays.
    """
    given = set(map(id, parts))
    kept = set(map(id, _tensors_in(spared))) - given
    for part in parts:
        if is_engine(part) and is_within_step(part):
            raise cannot_forget_batches("the run cannot go on")
        for tensor in _tensors_of(part):
            gradient = tensor.grad if tensor.is_leaf and id(tensor) not in kept else None
            if gradient is not None and not _is_among(gradient, given):
                _forget_gradient(tensor, gradient)
        if isinstance(part, torch.nn.Module):
            forget_unreduced(part.modules())
        if isinstance(part, torch.optim.Optimizer):
            # A scaler lends these to a fused one, and would multiply its next scale by that one.
            vars(part).pop("grad_scale", None)
            vars(part).pop("found_inf", None)
        # Or a scaler would take the next gradients for unscaled.
        getattr(part, "__dict__", {}).get("_per_optimizer_states", {}).clear()


def _tensors_of(part: Any) -> Iterable[torch.Tensor]:
    if isinstance(part, torch.Tensor):
        return (part,)
    if isinstance(part, torch.nn.Module):
        return part.parameters()
    # DeepSpeed allocates the gradients of its masters once, and overwrites them at each step.
    is_own = isinstance(part, torch.optim.Optimizer) and not isinstance(part, ZeroOptimizer)
    groups = part.param_groups if is_own else ()
    return (parameter for group in groups for parameter in group["params"])


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Not an optimizer's, which are the model's."""
    if not isinstance(value, torch.optim.Optimizer):
        yield from _tensors_of(value)
    for child in children(value):
        yield from _tensors_in(child)


def _is_among(gradient: torch.Tensor, ids: set[int]) -> bool:
    return id(gradient) in ids or (gradient._base is not None and id(gradient._base) in ids)


def _forget_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    # A CUDA graph may hold it, or the owner of the buffer that it lies in. Zero is second best,
    # since an optimizer passes over only those parameters that have no gradient.
    if gradient.layout == torch.strided and (gradient.is_cuda or gradient._base is not None):
        gradient.detach().zero_()
    else:
        tensor.grad = None
