"""Tensors made of other tensors: sparse ones, and subclasses such as quantised optimizer state."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from stillframe._binding.errors import Error, unstorable
from stillframe._tree import classes
from stillframe._tree.decode import Composite, rebuild
from stillframe._tree.encode import Encoder

_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_COMPRESSED = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_bsc: _BY_COLUMN,
}
_LAYOUTS = {
    str(layout).removeprefix("torch."): layout for layout in (torch.sparse_coo, *_COMPRESSED)
}


def is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and (tensor.is_sparse or tensor.layout in _COMPRESSED)


def is_composite(tensor: torch.Tensor) -> bool:
    """A subclass of Parameter that only adds attributes counts as a plain parameter."""
    kind = type(tensor)
    if kind is torch.Tensor or (issubclass(kind, torch.nn.Parameter) and not _wraps(kind)):
        return is_sparse(tensor)
    return True


def _wraps(kind: type) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def take_apart(tensor: Any, path: str) -> Composite:
    details = {"shape": tuple(tensor.shape)}
    if is_sparse(tensor):
        layout, tensor = str(tensor.layout).removeprefix("torch."), tensor.detach()
        if tensor.is_sparse:
            parts = {"indices": tensor._indices(), "values": tensor._values()}
            return Composite(layout, parts, details | {"coalesced": tensor.is_coalesced()})
        names = (*_COMPRESSED[tensor.layout], "values")
        return Composite(layout, {name: getattr(tensor, name)() for name in names}, details)
    kind = type(tensor)
    if kind.__name__ == "ShardedTensor":
        raise unstorable(path, "it is a ShardedTensor. Use a DTensor, or gather it")
    if hasattr(tensor, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        details |= {"strides": tuple(tensor.stride()), "context": context}
        return Composite(classes.remember(kind), parts, details)
    if _wraps(kind):
        raise unstorable(
            path,
            f"{classes.name_of(kind)} hides its data. Give it "
            "__tensor_flatten__ and __tensor_unflatten__",
        )
    attributes = {"attributes": dict(vars(tensor))}
    return Composite(
        classes.remember(kind), {"data": tensor.as_subclass(torch.Tensor)}, details | attributes
    )


def encode_composite(encoder: Encoder, tensor: torch.Tensor, path: str, depth: int) -> Any:
    composite = take_apart(tensor, path)
    node = {
        "$composite": composite.kind,
        "parts": encoder.mapping(composite.parts, path, depth),
        "details": encoder.mapping(composite.details, path, depth),
    }
    parameter = isinstance(tensor, torch.nn.Parameter)
    if is_sparse(tensor) and not encoder.in_module and (parameter or tensor.requires_grad):
        node["options"] = {"parameter": parameter, "requires_grad": tensor.requires_grad}
    return node


def find_class(name: str) -> Any:
    """A layout, or a class that the program has imported: a snapshot imports nothing."""
    if name in _LAYOUTS:
        return _LAYOUTS[name]
    try:
        kind = classes.Finder().find(name)
    except classes.NotBuiltError as error:
        raise Error(f"the snapshot holds a {name:.200}, which {'. '.join(error.args)}") from None
    if not issubclass(kind, torch.Tensor):
        raise Error(f"the snapshot holds a {name:.200}, which is no tensor. Define it as it was")
    return kind


def _coo(parts: dict[str, Any], details: dict[str, Any]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        parts["indices"],
        parts["values"],
        details["shape"],
        device=parts["values"].device,
        is_coalesced=details["coalesced"],
        check_invariants=True,
    )


def _compressed(layout: Any, parts: dict[str, Any], shape: Any) -> torch.Tensor:
    """Checked on the host, since a check that fails on a GPU ends the process's use of it."""
    starts, places, values = (parts[name] for name in (*_COMPRESSED[layout], "values"))
    make = partial(torch.sparse_compressed_tensor, size=shape, layout=layout)
    blank = values.new_empty(values.shape, device="cpu")
    rows, columns = starts.cpu(), places.cpu()
    try:
        make(rows, columns, blank, device="cpu", check_invariants=True)
    except RuntimeError:
        # PyTorch's own products leave indices unsorted, and only their bounds keep memory safe.
        # So all else is checked with 0, 1, 2... in their place.
        count = torch.arange(columns.shape[-1], dtype=rows.dtype).expand_as(columns).contiguous()
        row_of = (torch.searchsorted(rows.contiguous(), count, right=True) - 1).clamp(min=0)
        in_order = (count - rows.gather(-1, row_of)).to(columns.dtype)
        make(rows, in_order, blank, device="cpu", check_invariants=True)
        batch, axis = starts.dim() - 1, int(_COMPRESSED[layout] is _BY_ROW)
        is_blocked = layout in (torch.sparse_bsr, torch.sparse_bsc)
        end = shape[batch + axis] // (values.shape[batch + 1 + axis] if is_blocked else 1)
        if not 0 <= columns.min() <= columns.max() < end:
            raise
    return make(starts, places, values, device=values.device, check_invariants=False)


def overwrite(live: Any, loaded: Any) -> None:
    """A sparse tensor takes other indices and values. Others may share its old ones."""
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        if live.is_sparse:
            live.copy_(loaded)
            return
        if not (live._backward_hooks or live._post_accumulate_grad_hooks):
            is_parameter = isinstance(live, torch.nn.Parameter)
            twin = _dressed(loaded.clone(), is_parameter, live.requires_grad)
            vars(twin).update(vars(live))
            with suppress(RuntimeError):  # a graph or a weak reference holds it
                torch.utils.swap_tensors(live, twin)
                return
        live.resize_as_sparse_(loaded)
        live.copy_(loaded)


def _dressed(tensor: torch.Tensor, parameter: bool = False, requires_grad: bool = False) -> Any:
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _on_device(context: Any, device: torch.device) -> Any:
    """NF4 notes its device, and its parts may have been loaded onto another."""
    if isinstance(context, torch.device):
        return device
    return rebuild(context, lambda _, item: _on_device(item, device))


def assemble(
    kind: Any, parts: dict[str, Any], details: dict[str, Any], options: dict[str, Any]
) -> Any:
    if kind is torch.sparse_coo:
        return _dressed(_coo(parts, details), **options)
    if kind in _COMPRESSED:
        return _dressed(_compressed(kind, parts, details["shape"]), **options)
    if "context" in details:
        context, devices = details["context"], {part.device for part in parts.values()}
        context = _on_device(context, *devices) if len(devices) == 1 else context
        shape = torch.Size(details["shape"])
        return kind.__tensor_unflatten__(parts, context, shape, details["strides"])
    tensor = parts["data"].as_subclass(kind)
    vars(tensor).update(details["attributes"])
    return tensor
