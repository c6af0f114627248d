"""Sharded tensors that are not read in place, such as an EMA that a callback keeps.

A snapshot knows their boxes, and not their meshes. So each is laid out like the model's weights.
"""

from collections import defaultdict
from typing import Any

import torch

from stillframe._arrays.torch.dtensor import is_dtensor
from stillframe._arrays.torch.modules import module_state
from stillframe._core.restore import Restore
from stillframe._tree.decode import Stored, rebuild
from stillframe._tree.matching import child


class Layouts:
    def __init__(self, module: Any, saved_weights: Any) -> None:
        # By the whole shape: each sharded weight, and the box that the snapshot has under its name
        self._weights: dict[tuple[int, ...], list[tuple[Any, Any]]] = defaultdict(list)
        for name, live in module_state(module).items():
            if is_dtensor(type(live)):
                self._weights[tuple(live.shape)].append((live, _box(child(saved_weights, name))))
        self._only = _one_layout([live for found in self._weights.values() for live, _ in found])

    def read(self, restore: Restore, saved: Any) -> Any:
        """Gives `saved` with this rank's shards in new DTensors. The rest stays to be read."""
        if not isinstance(saved, Stored):
            return rebuild(saved, lambda _, item: self.read(restore, item))
        empty = None if saved.global_shape is None else self._empty(saved)
        return saved if empty is None else restore.fill(empty, saved, saved.name)

    def _empty(self, saved: Stored) -> Any:
        from torch.distributed.tensor import empty

        shape, dtype = saved.whole_shape, getattr(torch, saved.dtype)
        found = self._weights.get(shape, [])
        # Tensor parallelism cuts some square weights by rows, and others by columns.
        alike = [live for live, box in found if box == _box(saved)] or [live for live, _ in found]
        if (like := _one_layout(alike)) is not None:
            return torch.empty_like(like, dtype=dtype)
        if (like := self._only) is None or not shape:
            return None
        return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)


def _box(saved: Any) -> Any:
    return (saved.offset, saved.shape) if isinstance(saved, Stored) else None


def _one_layout(tensors: list[Any]) -> Any:
    """One of them, if all are laid out alike."""
    return tensors[0] if len({(t.device_mesh, t.placements) for t in tensors}) == 1 else None


def placed_like(live: Any, value: Any) -> Any:
    """With no collective. `value` is whole if the job that saved it had no shards."""
    if not all(map(torch.is_tensor, (live, value))) or is_dtensor(type(value)):
        return value
    if not is_dtensor(type(live)):
        return value.to(live.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, live.device_mesh, live.placements, src_data_rank=None)
