"""Finds the box of a DTensor that this rank holds, with no collective and no copy."""

import sys
import weakref
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch

from stillframe._binding.errors import unstorable
from stillframe._tree.decode import Stored

Offset = tuple[int, ...]
_REMEDY = "Redistribute it to Shard and Replicate placements"


class _Cut(NamedTuple):
    """One mesh dimension's division of one tensor dimension."""

    ranks: int
    rank: int
    split_factor: int  # above 1 for a strided shard, which takes its part of that many pieces


# By the id of a spec: what the offset was worked out from, the offset, and what ends the entry.
_offsets: dict[int, tuple[Any, Offset, Any]] = {}


def is_dtensor(kind: type) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and issubclass(kind, dtensor)


def box_of(tensor: Any, path: str = "a DTensor") -> tuple[torch.Tensor, Offset] | None:
    """The local tensor and where it starts in the whole. None if this is no DTensor.

    A rank outside the mesh gets an empty box, which for a scalar has one dimension.
    """
    if not is_dtensor(type(tensor)):
        return None
    local, spec = tensor._local_tensor, tensor._spec
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise unstorable(
            path, f"its local part is a {type(local).__name__}. Shard a plain tensor instead"
        )
    key, facts = id(spec), (spec.placements, spec.tensor_meta, local.shape)
    known = _offsets.get(key)
    if not known or known[0] != facts:
        offset = _offset(spec, local.shape, path)
        known = _offsets[key] = facts, offset, weakref.ref(spec, lambda _: _offsets.pop(key, None))
    offset = known[1]
    if len(offset) != local.dim():
        local = local.new_empty([0] * len(offset))
    return local, offset


def empty_state(parameter: Any, stored: Stored) -> torch.Tensor | None:
    """For an optimizer's state of a DTensor, sharded as that is. None for a plain counter."""
    shape, dtype = stored.whole_shape, getattr(torch, stored.dtype, None)
    if shape == tuple(parameter.shape) and (shape or stored.global_shape is not None):
        return torch.empty_like(parameter, dtype=dtype)
    if stored.global_shape is None:
        return None
    # A statistic of rows or columns is whole along the dimension that it sums over.
    tensor = sys.modules["torch.distributed.tensor"]
    placements = [
        p
        if p.is_replicate() or shape[p.dim : p.dim + 1] == (parameter.shape[p.dim],)
        else tensor.Replicate()
        for p in parameter.placements
    ]
    empty: torch.Tensor = tensor.empty(
        shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements
    )
    return empty


def _offset(spec: Any, local_shape: Sequence[int], path: str) -> Offset:
    for placement in spec.placements:
        if placement.is_partial():
            raise unstorable(path, f"it is {placement!r}, so no rank has its values. {_REMEDY}")
        if not (placement.is_replicate() or hasattr(placement, "dim")):
            raise unstorable(path, f"its placement, {placement!r}, is unknown. {_REMEDY}")
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return (0,) * max(len(spec.shape), 1)
    cuts = [_cuts(spec, coordinate, dimension) for dimension in range(len(spec.shape))]
    # FSDP2 may give an empty shard another empty shape than its placements do.
    if 0 in local_shape and 0 in map(_start, spec.shape, repeat(0), cuts):
        return (0,) * len(cuts)
    starts = list(map(_start, spec.shape, local_shape, cuts))
    if None in starts or len(local_shape) != len(spec.shape):
        raise unstorable(
            path,
            f"its local part, of shape {tuple(local_shape)}, is not one box of a "
            f"{tuple(spec.shape)} tensor placed as {spec.placements}. {_REMEDY}, or give "
            "from_local() the whole shape",
        )
    return tuple(start or 0 for start in starts)


def _cuts(spec: Any, coordinate: Sequence[int], dimension: int) -> list[_Cut]:
    axes = [
        axis
        for axis, placement in enumerate(spec.placements)
        if not placement.is_replicate() and placement.dim % len(spec.shape) == dimension
    ]
    factors = {axis: getattr(spec.placements[axis], "split_factor", 1) for axis in axes}
    if set(factors.values()) == {1}:
        stated = getattr(spec, "shard_order", None) or ()
        axes = next((list(e.mesh_dims) for e in stated if e.tensor_dim == dimension), axes)
    return [_Cut(spec.mesh.size(axis), coordinate[axis], factors[axis]) for axis in axes]


def _start(size: int, local_size: int, cuts: list[_Cut]) -> int | None:
    """None unless the local items are one run, whose place is beyond doubt.

    FSDP2 means by a strided shard that it cut after tensor parallelism did; distribute_tensor()
    takes it literally. For uneven sizes the two differ, and the local size tells which it was.
    """
    readings = (_held(size, order) for order in (cuts, _as_nested(cuts)) if order is not None)
    fitting = {runs for runs in readings if sum(map(len, runs)) == local_size}
    if len(fitting) != 1 or len(runs := fitting.pop()) > 1:
        return None
    return runs[0].start if runs else 0


def _as_nested(cuts: list[_Cut]) -> list[_Cut] | None:
    """Plain cuts, each placed after those that make as many pieces as its split factor."""
    order: list[_Cut] = []
    for cut in reversed(cuts):
        at, pieces = 0, 1
        while pieces < cut.split_factor and at < len(order):
            at, pieces = at + 1, pieces * order[at].ranks
        if pieces != cut.split_factor:
            return None
        order.insert(at, cut._replace(split_factor=1))
    return order


def _held(size: int, cuts: list[_Cut]) -> tuple[range, ...]:
    """The runs of indices that are left to this rank."""
    runs = [range(size)]
    for ranks, rank, factor in cuts:
        pieces = [_chunk(runs, factor, piece) for piece in range(factor)]
        runs = [run for piece in pieces for run in _chunk(piece, ranks, rank)]
    joined: list[range] = []
    for run in runs:
        follows = joined and joined[-1].stop == run.start
        joined.append(range(joined.pop().start, run.stop) if follows else run)
    return tuple(joined)


def _chunk(runs: list[range], count: int, which: int) -> list[range]:
    """As torch.chunk cuts: the last chunks are short or empty."""
    length = -(-sum(map(len, runs)) // count)
    kept, start = [], which * length
    for run in runs:
        kept.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return [run for run in kept if run]
