"""Tensors made of other tensors: sparse ones, and subclasses such as quantised optimizer state."""

from collections.abc import Iterator
from typing import Any

import torch

from ._decode import Composite
from ._encode import Encoder
from ._errors import Error, unstorable

_SPARSE = "sparse_coo"


def is_composite(tensor: torch.Tensor) -> bool:
    """A subclass of Parameter that only adds attributes counts as a plain parameter."""
    kind = type(tensor)
    if kind is torch.Tensor or (issubclass(kind, torch.nn.Parameter) and not _wraps(kind)):
        return tensor.is_sparse
    return True


def _wraps(kind: type) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def take_apart(tensor: Any, path: str) -> Composite:
    details = {"shape": tuple(tensor.shape)}
    if tensor.is_sparse:
        parts = {"indices": tensor._indices(), "values": tensor._values()}
        return Composite(_SPARSE, parts, details | {"coalesced": tensor.is_coalesced()})
    kind = type(tensor)
    if kind.__name__ == "ShardedTensor":
        raise unstorable(path, "it is a ShardedTensor. Use a DTensor, or gather it")
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        details |= {"strides": tuple(tensor.stride()), "context": context}
        return Composite(_name_of(kind), parts, details)
    if _wraps(kind):
        raise unstorable(
            path,
            f"{_name_of(kind)} hides its data. Give it __tensor_flatten__ and __tensor_unflatten__",
        )
    attributes = {"attributes": dict(vars(tensor))}
    return Composite(
        _name_of(kind), {"data": tensor.as_subclass(torch.Tensor)}, details | attributes
    )


def encode_composite(encoder: Encoder, tensor: torch.Tensor, path: str, depth: int) -> Any:
    composite = take_apart(tensor, path)
    return {
        "$composite": composite.kind,
        "parts": encoder.mapping(composite.parts, path, depth),
        "details": encoder.mapping(composite.details, path, depth),
    }


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in reversed(subclasses):
        yield subclass
        yield from _subclasses(subclass)


def find_class(name: str) -> Any:
    """Only among the classes that the program has imported: a snapshot imports nothing."""
    if name == _SPARSE:
        return None
    for kind in _subclasses(torch.Tensor):
        if _name_of(kind) == name:
            return kind
    raise Error(
        f"the snapshot holds a {name:.200}, which is not imported. Import it before loading"
    )


def assemble(kind: Any, parts: dict[str, Any], details: dict[str, Any]) -> Any:
    if kind is None:
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            details["shape"],
            device=parts["values"].device,
            is_coalesced=details["coalesced"],
            check_invariants=True,
        )
    if "context" in details:
        shape = torch.Size(details["shape"])
        return kind.__tensor_unflatten__(parts, details["context"], shape, details["strides"])
    tensor = parts["data"].as_subclass(kind)
    vars(tensor).update(details["attributes"])
    return tensor
