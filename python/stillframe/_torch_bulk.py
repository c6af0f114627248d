"""Describes a dict of ordinary tensors a column at a time, with no Python call for each.

Models and optimizers are made of such dicts, and the GPU idles while they are walked.
"""

from collections.abc import Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, or_
from typing import Any

import torch

from ._encode import Encoder, fits_json
from ._torch import NVIDIA, REAL_DTYPES

_Tensor = torch.Tensor
_PLAIN = {_Tensor, torch.nn.Parameter}


def _are_plain(keys: list[Any]) -> bool:
    kinds = set(map(type, keys))
    if kinds == {int}:
        return bool(min(keys) >= 0 and max(keys) < 2**63)
    return kinds == {str} and fits_json("".join(keys))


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
        dtypes = list(map(REAL_DTYPES.__getitem__, map(attrgetter("dtype"), tensors)))
        if not all(map(_Tensor.is_contiguous, tensors)) or any(map(_Tensor.is_neg, tensors)):
            return False
        shapes = list(map(attrgetter("shape"), tensors))
        addresses = list(map(_Tensor.data_ptr, tensors))
    except (KeyError, RuntimeError):
        return False
    is_stable: dict[type, bool] = {
        _Tensor: encoder.stable,
        torch.nn.Parameter: encoder.stable_parameters,
    }
    stable = [gpu and is_stable[kind] for gpu, kind in zip(on_gpu, kinds, strict=True)]
    encoder.layouts += zip(dtypes, shapes, repeat(None), map(_Tensor.get_device, tensors), stable)
    encoder.addresses += addresses
    encoder.arrays += tensors
    encoder.stable_storages += map(_Tensor.untyped_storage, compress(tensors, stable))
    return True


def encode(encoder: Encoder, values: Mapping[Any, Any], prefix: str) -> Any:
    """A dict of tensors, or of dicts of them that have the same keys. None for anything else."""
    keys, items, first = list(values), list(values.values()), len(encoder.names)
    if not _are_plain(keys):
        return None
    if set(map(type, items)) != {dict}:
        if not _add_all(encoder, items):
            return None
        encoder.names += [f"{prefix}{key}" for key in keys]
        return {"$tensors": first, "keys": keys}

    inner = list(items[0])
    all_inner = list(chain.from_iterable(items))
    if not _are_plain(all_inner) or all_inner != inner * len(items):
        return None
    if set(map(len, items)) != {len(inner)}:
        return None
    if not _add_all(encoder, list(chain.from_iterable(map(dict.values, items)))):
        return None
    outers = [f"{prefix}{key}/" for key in keys]
    encoder.names += [f"{outer}{key}" for outer in outers for key in inner]
    return {"$tensors": first, "keys": keys, "inner": inner}
