"""Describes a dict of ordinary tensors a column at a time, with no Python call for each.

Models and optimizers are made of such dicts, and the GPU idles while they are walked. So the rows
of the walk before are used again wherever the columns are the same.
"""

from collections.abc import Mapping
from itertools import chain
from operator import attrgetter, or_
from typing import Any

import torch

from ._encode import Encoder, fits_json
from ._native import HOST
from ._table import STABLE, Layout
from ._torch import NVIDIA, REAL_DTYPES

_Tensor = torch.Tensor
_PLAIN = {_Tensor, torch.nn.Parameter}


def _are_plain(keys: list[Any]) -> bool:
    kinds = set(map(type, keys))
    if kinds == {int}:
        return bool(min(keys) >= 0 and max(keys) < 2**63)
    return kinds == {str} and fits_json("".join(keys))


def _layouts(
    dtypes: list[torch.dtype], shapes: list[torch.Size], devices: list[int], flags: list[int]
) -> list[Layout]:
    return [
        (REAL_DTYPES[dtype], shape, None, device, flag & ~STABLE if device == HOST else flag, None)
        for dtype, shape, device, flag in zip(dtypes, shapes, devices, flags, strict=True)
    ]


def _names(prefix: str, keys: list[Any], inner: list[Any] | None) -> list[str]:
    outers = [f"{prefix}{key}" for key in keys]
    return outers if inner is None else [f"{outer}/{key}" for outer in outers for key in inner]


def _add_all(encoder: Encoder, tensors: list[Any]) -> bool:
    """Adds all but the names. False, with nothing added, if any tensor is unusual."""
    kinds = list(map(type, tensors))
    if not _PLAIN.issuperset(kinds):
        return False
    if not encoder.in_module and (
        torch.nn.Parameter in kinds or any(map(attrgetter("requires_grad"), tensors))
    ):
        return False
    on_gpu = list(map(attrgetter("is_cuda"), tensors)) if NVIDIA else [False] * len(tensors)
    if not all(on_gpu) and not all(map(or_, on_gpu, map(attrgetter("is_cpu"), tensors))):
        return False
    try:
        if not all(map(_Tensor.is_contiguous, tensors)) or any(map(_Tensor.is_neg, tensors)):
            return False
        addresses = list(map(_Tensor.data_ptr, tensors))
        encoder.layouts += encoder.remembered(
            _layouts,
            list(map(attrgetter("dtype"), tensors)),
            list(map(attrgetter("shape"), tensors)),
            list(map(_Tensor.get_device, tensors)),
            list(map(encoder.flags_of, tensors, [kind is not _Tensor for kind in kinds])),
        )
    except (KeyError, RuntimeError):
        return False
    encoder.addresses += addresses
    encoder.arrays += tensors
    return True


def encode(encoder: Encoder, values: Mapping[Any, Any], prefix: str) -> Any:
    """A dict of tensors, or of dicts of them that have the same keys. None for anything else."""
    keys, items = list(values), list(values.values())
    if not _are_plain(keys):
        return None
    node: dict[str, Any] = {"$tensors": len(encoder.names), "keys": keys}
    if set(map(type, items)) == {dict}:
        inner = node["inner"] = list(items[0])
        all_inner = list(chain.from_iterable(items))
        if not _are_plain(all_inner) or all_inner != inner * len(items):
            return None
        if set(map(len, items)) != {len(inner)}:
            return None
        items = list(chain.from_iterable(map(dict.values, items)))
    if not _add_all(encoder, items):
        return None
    encoder.names += encoder.remembered(_names, prefix, keys, node.get("inner"))
    return node
