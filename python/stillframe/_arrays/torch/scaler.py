"""A GradScaler's state_dict(), without its wait for the GPU."""

from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler

from stillframe._arrays.torch.tensors import add_tensor
from stillframe._tree.decode import NUMBER_FORMATS
from stillframe._tree.encode import Encoder, Handler, encode_object

_READERS = ("state_dict", "get_scale", "_get_scale_async", "_get_growth_tracker")
# Each tensor, and the number that state_dict() gives until the first step has made it.
NUMBERS = {"_scale": "_init_scale", "_growth_tracker": "_init_growth_tracker"}


class _Number(NamedTuple):
    """Is stored as the tensor, and comes back as its item()."""

    tensor: torch.Tensor


def scaler_state(scaler: Any) -> Any:
    """For an encoder only. A scaler that saves in its own way is left to do that."""
    own = vars(scaler)
    if not isinstance(scaler, GradScaler) or any(
        name in own or getattr(type(scaler), name, None) is not getattr(GradScaler, name, None)
        for name in _READERS
    ):
        return scaler.state_dict()
    twin = object.__new__(type(scaler))
    vars(twin).update(own)
    for name, initial in NUMBERS.items():
        if own.get(name) is not None:
            vars(twin).update({name: None, initial: _Number(own[name])})
    return twin.state_dict()


def _encode_number(encoder: Encoder, number: _Number, path: str, depth: int) -> Any:
    tensor = number.tensor
    fits = encoder.has_rows and str(tensor.dtype).removeprefix("torch.") in NUMBER_FORMATS
    row = add_tensor(encoder, tensor, path, 0, None) if fits else None
    return encoder.encode(tensor.item(), path, depth) if row is None else {"$number": row}


def _encode_scaler(encoder: Encoder, scaler: Any, path: str, depth: int) -> Any:
    if encoder.dry_run:
        return encode_object(encoder, scaler, path, depth)
    return encoder.encode(scaler_state(scaler), path, depth + 1)


def handler_for(kind: type) -> Handler | None:
    if kind is _Number:
        return _encode_number
    return _encode_scaler if issubclass(kind, GradScaler) else None
