"""A copy of a model's small buffers, such as BatchNorm's, which any forward pass may change."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

_COPIED_BYTES = 2**16

_layout = attrgetter("shape", "dtype", "device")


def same_bits(earlier: torch.Tensor | None, now: torch.Tensor | None) -> bool:
    if earlier is None or now is None:
        return earlier is now
    as_bytes = [t.cpu().flatten().contiguous().view(torch.uint8) for t in (earlier, now)]
    return earlier.dtype == now.dtype and torch.equal(*as_bytes)


def _is_small(buffer: Any) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return (
        is_plain and not (buffer.is_meta or buffer.is_quantized) and buffer.nbytes <= _COPIED_BYTES
    )


class Buffers:
    def __init__(self, modules: list[Any]) -> None:
        self._places = [
            (module._buffers, name)
            for module in modules
            if isinstance(module._buffers, dict)
            for name, buffer in module._buffers.items()
            if _is_small(buffer) and name not in module._non_persistent_buffers_set
        ]
        self._layouts: list[Any] = []
        self._copies: list[torch.Tensor] = []
        self._batches: list[list[int]] = []

    def copy(self) -> bool:
        """With one kernel for each dtype, into the copy before. False if there is none to make."""
        live: list[Any] = [buffers.get(name) for buffers, name in self._places]
        if set(map(type, live)) != {torch.Tensor}:
            return False
        layouts = list(map(_layout, live))
        if layouts != self._layouts:
            if not all(map(_is_small, live)):
                return False
            self._layouts, self._copies = layouts, list(map(torch.empty_like, live))
            batches = defaultdict(list)
            for at, (_, dtype, device) in enumerate(layouts):
                batches[dtype, device].append(at)
            self._batches = list(batches.values())
        with torch.no_grad():
            for batch in self._batches:
                torch._foreach_copy_([self._copies[at] for at in batch], [live[at] for at in batch])
        return True

    @contextmanager
    def set_back(self) -> Iterator[None]:
        """Only those that differ, so that the others stay tied and laid out as they are."""
        live = [buffers.get(name) for buffers, name in self._places]
        stand_ins: dict[int, torch.Tensor] = {}
        try:
            for (buffers, name), now, copy in zip(self._places, live, self._copies, strict=True):
                if not same_bits(copy, now):
                    buffers[name] = stand_ins.setdefault(id(now), copy)
            yield
        finally:
            for (buffers, name), now in zip(self._places, live, strict=True):
                buffers[name] = now
