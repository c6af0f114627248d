"""Follows a framework's own conversion of weights, on tensors that have no memory.

Each result must be a box of one source, perhaps transposed or squeezed, or several of those
joined. "Pretrained models" in docs/reference/format.md describes the pieces.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stillframe._arrays.torch.pretrained.models import NotExportableError

_COPIES = (torch.Tensor.contiguous, torch.Tensor.clone, torch.Tensor.detach, torch.Tensor.cpu)

# By name, each tensor's dtype and whole shape
Described = dict[str, tuple[str, tuple[int, ...]]]


class ConversionError(NotExportableError):
    def __init__(self, name: str) -> None:
        super().__init__(f"save_pretrained() does more to make {name} than cut, join and transpose")


class Tracer(TorchFunctionMode):
    def __init__(self, described: Described) -> None:
        super().__init__()
        self.tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (dtype, shape) in described.items()
        }
        self._sources = {tensor.untyped_storage(): name for name, tensor in self.tensors.items()}
        self._joined: dict[int, tuple[torch.Tensor, list[torch.Tensor], int]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _COPIES:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat:
            dimension = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            self._joined[id(result)] = result, list(args[0]), dimension
        elif func is torch.transpose and id(args[0]) in self._joined:
            _, parts, dimension = self._joined[id(args[0])]
            one, other = (axis % result.ndim for axis in (*args[1:], *(kwargs or {}).values()))
            dimension = {one: other, other: one}.get(dimension % result.ndim, dimension)
            turned = [self.__torch_function__(func, types, (part, one, other)) for part in parts]
            self._joined[id(result)] = result, turned, dimension
        return result

    def recipe(self, name: str, tensor: torch.Tensor) -> Any:
        """The name of the source that it is, or its shape and its pieces."""
        if (origin := self._sources.get(tensor.untyped_storage())) is not None:
            source = self.tensors[origin]
            if (tensor.shape, tensor.stride()) == (source.shape, source.stride()):
                return origin
        return {"shape": list(tensor.shape), "pieces": self._pieces(name, tensor)}

    def _pieces(self, name: str, tensor: torch.Tensor) -> list[dict[str, Any]]:
        if id(tensor) not in self._joined:
            return [self._piece(name, tensor)]
        _, parts, dimension = self._joined[id(tensor)]
        pieces, at = [], 0
        for part in parts:
            for piece in self._pieces(name, part):
                piece["at"][dimension] += at
                pieces.append(piece)
            at += part.shape[dimension]
        return pieces

    def _piece(self, name: str, view: torch.Tensor) -> dict[str, Any]:
        origin = self._sources.get(view.untyped_storage())
        if origin is None or view.dtype != self.tensors[origin].dtype or not view.numel():
            raise ConversionError(name)
        shape, strides = self.tensors[origin].shape, self.tensors[origin].stride()
        start = [view.storage_offset() // step % n for n, step in zip(shape, strides, strict=True)]
        unused = {step: axis for axis, step in enumerate(strides) if shape[axis] > 1}
        axes = []
        for size, step in zip(view.shape, view.stride(), strict=True):
            axis = unused.pop(step, None) if size > 1 else -1
            if axis is None or (axis >= 0 and start[axis] + size > shape[axis]):
                raise ConversionError(name)
            axes.append(axis)
        at = [0] * view.ndim
        return {"from": origin, "start": start, "axes": axes, "size": list(view.shape), "at": at}


def sources_of(recipe: Any) -> list[str]:
    return [recipe] if isinstance(recipe, str) else [piece["from"] for piece in recipe["pieces"]]
