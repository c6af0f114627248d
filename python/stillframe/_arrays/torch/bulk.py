"""Describes a dict of ordinary tensors with no Python call for each.

Models and optimizers are made of such dicts, and the GPU idles while they are walked. So the rows
of the walk before are used again wherever the tensors are laid out as they were then.
"""

from collections.abc import Mapping
from itertools import chain, takewhile
from typing import Any, cast

import torch

from stillframe._arrays.torch.devices import NVIDIA
from stillframe._arrays.torch.dtensor import box_of
from stillframe._arrays.torch.layout_guard import Guard
from stillframe._arrays.torch.tensors import REAL_DTYPES, is_freed
from stillframe._binding.errors import UsageError
from stillframe._binding.native import HOST
from stillframe._binding.table import STABLE, Layout, has_gaps
from stillframe._tree.encode import Encoder
from stillframe._tree.json_text import Rendered, fits_json

_PLAIN = {torch.Tensor, torch.nn.Parameter}


def are_plain(keys: list[Any]) -> bool:
    kinds = set(map(type, keys))
    if kinds == {int}:
        return bool(min(keys) >= 0 and max(keys) < 2**63)
    return kinds == {str} and fits_json("".join(keys))


def _layout(encoder: Encoder, whole: torch.Tensor) -> Layout | None:
    """None if it needs more than a row and a number."""
    tensor, box = whole, None
    if type(whole) not in _PLAIN:
        try:
            found = box_of(whole) if encoder.trained else None
        except UsageError:
            return None  # the slow way refuses it by name
        if not found or found[0] is not getattr(whole, "_local_tensor", None):
            return None
        tensor, box = found[0], (whole.shape or (1,) * len(found[1]), found[1])
    parameter = isinstance(whole, torch.nn.Parameter)
    if not encoder.in_module and (parameter or whole.requires_grad):
        return None
    if tensor.dtype not in REAL_DTYPES or not (tensor.is_cpu or (tensor.is_cuda and NVIDIA)):
        return None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return None
    strides = None if tensor.is_contiguous() else tensor.stride()
    if strides and has_gaps(tensor.shape, strides):
        return None
    device, flags = tensor.get_device(), encoder.flags_of(whole, parameter)
    if device == HOST:
        flags &= ~STABLE
    return REAL_DTYPES[tensor.dtype], tensor.shape, strides, device, flags, box


class _Rows:
    """The layouts of a list of tensors, and what tells whether they fit a later list."""

    def __init__(self, tensors: list[Any], layouts: list[Layout]) -> None:
        # Rows that are alike share one object, so there are few to fetch from memory.
        distinct = {layout: layout for layout in layouts}
        self.layouts = [distinct[layout] for layout in layouts]
        self.sharded = [at for at, tensor in enumerate(tensors) if type(tensor) not in _PLAIN]
        self.addresses: list[int] = []  # as last checked
        self._sharding = self._sharding_of(tensors)
        self._guard = Guard(self.local_parts(tensors))

    def _sharding_of(self, tensors: list[Any]) -> list[Any]:
        return [
            (type(t), t._spec, t._spec.tensor_meta, t.requires_grad, getattr(t, "_is_param", False))
            for t in map(tensors.__getitem__, self.sharded)
        ]

    def local_parts(self, tensors: list[Any]) -> list[Any]:
        parts = tensors.copy() if self.sharded else tensors
        for at in self.sharded:
            parts[at] = tensors[at]._local_tensor
        return parts

    def parts_if_alike(self, tensors: list[Any]) -> list[Any] | None:
        """The plain tensors whose memory the rows describe."""
        try:
            if self._sharding_of(tensors) != self._sharding:
                return None
        except (AttributeError, IndexError):  # a DTensor has given way
            return None
        parts = self.local_parts(tensors)
        return parts if self._guard.admits(parts) else None


def add_rows(encoder: Encoder, tensors: list[Any], names: list[str]) -> bool:
    """False, with nothing added, if any tensor is unusual."""
    excused = encoder.excused and list(map(encoder.excused.__contains__, map(id, tensors)))
    facts = encoder.in_module, encoder.flags, encoder.parameter_flags, excused
    rows = encoder.recall(add_rows, facts)
    parts = rows and rows.parts_if_alike(tensors)
    if not parts:
        layouts = list(takewhile(bool, (_layout(encoder, tensor) for tensor in tensors)))
        if len(layouts) < len(tensors):
            return False
        rows = _Rows(tensors, cast(list[Layout], layouts))
        parts = rows.local_parts(tensors)
    try:
        addresses = list(map(torch.Tensor.data_ptr, parts))
    except RuntimeError:
        return False
    # The list before stays if it is equal, since the very same items compare at once later on.
    if addresses != rows.addresses:
        if any(map(is_freed, parts)):
            return False
        rows.addresses = addresses
    encoder.note(add_rows, facts, rows)
    first = len(encoder.names)
    encoder.wholes |= {first + at: tensors[at] for at in rows.sharded}
    encoder.names += names
    encoder.layouts += rows.layouts
    encoder.addresses += rows.addresses
    encoder.arrays += parts
    return True


def names_and_node(
    first_row: int, prefix: str, keys: list[Any], inner: list[Any] | None = None
) -> tuple[list[str], Rendered]:
    names, node = [f"{prefix}{key}" for key in keys], {"$tensors": first_row, "keys": keys}
    if inner:
        names, node["inner"] = [f"{outer}/{key}" for outer in names for key in inner], inner
    return names, Rendered(node)


def encode_many(encoder: Encoder, values: Mapping[Any, Any], prefix: str) -> Any:
    """A dict of tensors, or of dicts of them that have the same keys. None for anything else."""
    keys, items, inner = list(values), list(values.values()), None
    if set(map(type, items)) == {dict}:
        inner, all_inner = list(items[0]), list(chain.from_iterable(items))
        if not are_plain(inner) or all_inner != inner * len(items):
            return None
        # 1.0 and True are equal to 1, and so is a member of an enum to its value.
        if len(set(map(type, all_inner))) > 1:
            return None
        items = list(chain.from_iterable(map(dict.values, items)))
    if not isinstance(items[0], torch.Tensor) or not are_plain(keys):
        return None
    names, node = encoder.remembered(names_and_node, len(encoder.names), prefix, keys, inner)
    return node if add_rows(encoder, items, names) else None
