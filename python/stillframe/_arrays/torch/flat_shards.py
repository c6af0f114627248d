"""A rank's range of a flattened tensor, which is how ZeRO shards, as boxes of the whole tensor.

Stored as boxes, such shards are joined and cut anew in the same way as a DTensor's.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch

from stillframe._arrays.torch.tensors import REAL_DTYPES, dtype_name, is_freed
from stillframe._binding.errors import unstorable
from stillframe._binding.table import STABLE
from stillframe._tree.encode import Encoder

Shape = tuple[int, ...]
T = TypeVar("T")


class Box(NamedTuple):
    first: int  # the index of its first item in the flattened tensor
    shape: Shape
    offset: Shape


def _cut(shape: Shape, start: int, end: int) -> Iterator[Box]:
    """Each time, as many whole rows of the largest kind as begin at `start` and fit."""
    rows = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < end:
        offset = tuple(start // row % size for row, size in zip(rows, shape, strict=True))
        axis = next(a for a, row in enumerate(rows) if start % row == 0 and row <= end - start)
        count = min((end - start) // rows[axis], shape[axis] - offset[axis])
        yield Box(start, (1,) * axis + (count, *shape[axis + 1 :]), offset)
        start += count * rows[axis]


def boxes_of(shape: Shape, start: int, end: int) -> tuple[Box, ...]:
    """Those that make up a range. An empty one has one empty box, as outside a DTensor's mesh."""
    if start >= end:
        nothing = (0,) * max(len(shape), 1)
        return (Box(start, nothing, nothing),)
    return tuple(_cut(shape, start, end)) if shape else (Box(0, (), ()),)


class FlatShard:
    """Items `start` to `end` of a tensor of `shape`, which lie in `flat` from item `at` on."""

    __slots__ = ("at", "end", "flat", "shape", "start")

    def __init__(self, shape: Shape, start: int, end: int, flat: torch.Tensor, at: int) -> None:
        self.shape, self.start, self.end, self.flat, self.at = shape, start, end, flat, at

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.flat)

    def within(self, flat: torch.Tensor) -> "FlatShard":
        """The same range of another tensor that is laid out alike, such as a moment."""
        return FlatShard(self.shape, self.start, self.end, flat, self.at)

    def items(self) -> torch.Tensor:
        return self.flat.detach().view(-1)[self.at : self.at + self.end - self.start]

    def parts(self) -> list[tuple[torch.Tensor, Shape]]:
        """A view of each box, and where that starts in the whole."""
        items, boxes = self.items(), boxes_of(self.shape, self.start, self.end)
        return [
            (items.narrow(0, first - self.start, math.prod(shape)).view(shape), offset)
            for first, shape, offset in boxes
        ]


def encode_flat_shards(
    encoder: Encoder, shards: dict[str, tuple[FlatShard, int]], path: str, flat: torch.Tensor
) -> dict[str, Any]:
    """Takes each name's shard and flags, and describes that range of `flat`."""
    if not (encoder.trained or encoder.dry_run):
        raise unstorable(
            path, "this process holds only a shard of it. Save it with a Checkpointer on every rank"
        )
    if flat.dtype not in REAL_DTYPES or not flat.is_contiguous() or is_freed(flat):
        raise unstorable(path, "its values are not in memory. Do not offload them between steps")
    dtype, device, address = REAL_DTYPES[flat.dtype], flat.get_device(), flat.data_ptr()
    allowed, nodes = ~STABLE if flat.is_cpu else ~0, {}
    for name, (shard, flags) in shards.items():
        boxes, where = boxes_of(shard.shape, shard.start, shard.end), f"{path}/{name}"
        nodes[name] = {"$boxes": len(encoder.names), "count": len(boxes)}
        if not shard.shape:
            nodes[name]["scalar"] = True  # Its empty box cannot say so.
        for first, shape, offset in boxes:
            box = (shard.shape or (1,) * len(offset), offset)
            at = address + (shard.at + first - shard.start) * dtype[1]
            encoder.add(where, (dtype, shape, None, device, flags & allowed, box), at, flat)
    return nodes


def remembering(
    encoder: Encoder, facts: Any, flats: list[torch.Tensor], encode: Callable[[], T]
) -> T:
    """Calls `encode`, which describes ranges of `flats`, unless the walk before found the same.

    There are thousands of ranges, and the GPU idles while they are described.
    """
    places = list(map(torch.Tensor.data_ptr, flats)), [flat.dtype for flat in flats]
    facts = facts, places, encoder.parameter_flags, encoder.excused
    first, known = len(encoder.names), encoder.recall(remembering, facts)
    columns: list[list[Any]] = [encoder.names, encoder.layouts, encoder.addresses, encoder.arrays]
    if not known:
        result, numbers = encode(), {id(flat): number for number, flat in enumerate(flats)}
        *rows, arrays = (column[first:] for column in columns)
        known = result, rows, [numbers[id(flat)] for flat in arrays]
        for column in columns:
            del column[first:]
    encoder.note(remembering, facts, known)
    _, rows, owners = known
    for column, items in zip(columns, [*rows, map(flats.__getitem__, owners)], strict=True):
        column.extend(items)
    return cast(T, known[0])
