"""Tells quickly whether tensors are still laid out as some earlier ones were."""

from itertools import compress
from typing import Any

import torch

# torch.compile's own check, which reads a whole list in one call. It is private, so may be gone.
_TensorGuards = getattr(getattr(getattr(torch._C, "_dynamo", 0), "guards", 0), "TensorGuards", None)


def _facts(tensor: torch.Tensor) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    kind = type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()
    return kind, tensor.shape, tensor.stride()


def _checker(tensors: list[torch.Tensor]) -> Any:
    if not _TensorGuards:
        return None
    try:
        check = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return check if check(*tensors) else None
    except (AttributeError, TypeError, RuntimeError):
        return None


class Guard:
    """Watches all about plain tensors but their addresses.

    It holds no reference to them, not even a weak one: that makes torch.utils.swap_tensors() fail.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        # PyTorch's check refuses a tensor that comes twice, as a tied weight does.
        last = {id(tensor): at for at, tensor in enumerate(tensors)}
        self._at_once = [last[id(tensor)] == at for at, tensor in enumerate(tensors)]
        self._check = _checker(list(compress(tensors, self._at_once)))
        self._one_by_one = {
            at: _facts(tensor)
            for at, tensor in enumerate(tensors)
            if not (self._check and self._at_once[at])
        }

    def admits(self, tensors: list[Any]) -> bool:
        """It may refuse tensors that are alike, for one under another autocast mode."""
        if len(tensors) != len(self._at_once):
            return False
        if any(_facts(tensors[at]) != facts for at, facts in self._one_by_one.items()):
            return False
        if not self._check:
            return True
        return bool(self._check(*compress(tensors, self._at_once) if self._one_by_one else tensors))
