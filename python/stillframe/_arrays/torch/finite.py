"""Finds the parameters that hold an infinity or a NaN, such as a mask of -inf."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from stillframe._arrays.torch.composites import is_composite
from stillframe._arrays.torch.deepspeed.internals import local_part
from stillframe._arrays.torch.dtensor import is_dtensor

_PIECE_ITEMS = 2**20


def non_finite(parameters: list[Any]) -> list[Any]:
    """Waits once for each device."""
    by_device: defaultdict[torch.device, list[tuple[Any, torch.Tensor]]] = defaultdict(list)
    for parameter in {id(parameter): parameter for parameter in parameters}.values():
        values = parameter._local_tensor if is_dtensor(type(parameter)) else local_part(parameter)
        if _has_values(values):
            values = values.detach()
            by_device[values.device] += ((parameter, total) for total in _summaries(values))
    found = []
    for pairs in by_device.values():
        totals = torch.stack([total for _, total in pairs]).tolist()
        found += [
            p for (p, _), total in zip(pairs, totals, strict=True) if not math.isfinite(total)
        ]
    return found


def _has_values(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or is_composite(tensor) or tensor.is_meta:
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    # Four-bit floats are all finite, and FSDP frees the memory under some parameters.
    inexact = tensor.is_floating_point() or tensor.is_complex()
    has_memory = tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0
    return inexact and "float4" not in str(tensor.dtype) and has_memory


def _summaries(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """Scalars that are finite if it is, and need no temporary. A sum would overflow in halves."""
    if values.is_complex():
        values = torch.view_as_real(values.conj() if values.is_conj() else values)
    if values.dtype == torch.float16:
        yield from (values.amin(), values.amax())
    elif values.element_size() > 1:
        yield values.sum()
    elif values.numel() <= _PIECE_ITEMS:
        yield from _summaries(values.float())
    else:
        for half in values.chunk(2, values.shape.index(max(values.shape))):
            yield from _summaries(half)
