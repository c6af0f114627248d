"""The tensors of one snapshot, as the library's array of sf_tensor."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from stillframe._binding import native

STABLE, TRAINED = 1, 2  # sf_tensor_flags

# A shard's whole shape, and where it starts in that
Box = tuple[Sequence[int], Sequence[int]]
# (dtype name, item bytes), shape, strides or None for row-major, device, flags, box
Layout = tuple[tuple[str, int], Sequence[int], Sequence[int] | None, int, int, Box | None]

_WORDS = ctypes.sizeof(native.Tensor) // 8
_NAME, _DATA = native.Tensor.name.offset // 8, native.Tensor.data.offset // 8
_MAX_NAME_BYTES = 4096


class Memory(NamedTuple):
    """Where a live tensor's items are. Strides count items."""

    address: int
    device: int
    strides: Sequence[int]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Items from the first to the last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[after:]) for after in range(1, len(shape) + 1))


def has_gaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride > covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False


def overlapping(layouts: list[Layout], addresses: list[int]) -> set[int]:
    """The rows whose memory, gaps included, meets that of another row."""
    found: set[int] = set()
    furthest, reach = 0, (native.HOST - 1, 0)
    for row in sorted(range(len(layouts)), key=lambda row: (layouts[row][3], addresses[row])):
        (_, item_bytes), shape, strides, device, _, _ = layouts[row]
        items = math.prod(shape) if strides is None else span(shape, strides)
        if items and (device, addresses[row]) < reach:
            found |= {row, furthest}
        end = (device, addresses[row] + items * item_bytes)
        if end > reach:
            furthest, reach = row, end
    return found


class Table:
    """It serves from one snapshot to the next, until a name or a layout changes."""

    def __init__(self, names: list[str], layouts: list[Layout]) -> None:
        entries = {layout: _entry(layout) for layout in set(layouts)}
        packed = {layout: bytes(entry) for layout, entry in entries.items()}
        words = array("Q", b"".join([packed[layout] for layout in layouts]))

        encoded = [
            name.replace("\0", "\\0").encode(errors="backslashreplace")[:_MAX_NAME_BYTES]
            for name in names
        ]
        text = ctypes.create_string_buffer(b"\0".join(encoded))
        starts, address = array("Q"), ctypes.addressof(text)
        for name in encoded:
            starts.append(address)
            address += len(name) + 1
        words[_NAME::_WORDS] = starts
        self._names, self._layouts, self._words = names, layouts, words
        self._addresses: list[int] = []
        self._pointed_to = [entries, text]
        self.stable = [flags & STABLE for _, _, _, _, flags, _ in layouts]
        self.devices = {device for _, _, _, device, _, _ in entries} - {native.HOST}

    def describes(self, names: list[str], layouts: list[Layout]) -> bool:
        if layouts != self._layouts or names != self._names:
            return False
        # The next walk's items are likely these very objects, which compare at once.
        self._names, self._layouts = names, layouts
        return True

    def point_at(self, addresses: list[int]) -> Any:
        """Returns a pointer to the array."""
        if addresses != self._addresses:
            self._words[_DATA::_WORDS] = array("Q", addresses)
            self._addresses = addresses
        return native.pointer_into(self._words, "sf_tensor")


def _entry(layout: Layout) -> native.Tensor:
    (dtype, item_bytes), shape, strides, device, flags, box = layout
    numbers = ctypes.c_int64 * len(shape)
    return native.Tensor(
        dtype=dtype.encode(),
        shape=numbers(*shape),
        strides=None if strides is None else numbers(*strides),
        global_shape=numbers(*box[0]) if box else None,
        global_offset=numbers(*box[1]) if box else None,
        dimensions=len(shape),
        item_bytes=item_bytes,
        device=device,
        flags=flags,
    )
