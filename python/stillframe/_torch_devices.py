"""Which GPU a stored tensor or random state goes to."""

import ctypes
from typing import Any

import torch

from ._decode import Stored
from ._errors import UsageError, warn
from ._native import HOST

# ROCm builds call their devices "cuda" too, but the NVIDIA driver cannot reach them.
NVIDIA = torch.version.hip is None


def place(stored: Stored, device: Any) -> int:
    """The device for a new tensor: the one asked for, or else the one that it was saved from."""
    if device is None:
        if stored.device == HOST or (NVIDIA and stored.device < torch.cuda.device_count()):
            return stored.device
        if stored.device not in _missing_devices:
            _missing_devices.add(stored.device)
            warn(f"there is no GPU {stored.device} here; its tensors load into host memory")
        return HOST
    return ordinal_of(device)


_missing_devices: set[int] = set()


def ordinal_of(device: Any) -> int:
    try:
        asked = torch.device(device)
        if asked.type == "cpu":
            return HOST
        if asked.type == "cuda" and NVIDIA and (asked.index or 0) < torch.cuda.device_count():
            return int(torch.cuda.current_device() if asked.index is None else asked.index)
    except (RuntimeError, TypeError):
        pass
    raise UsageError(f'cannot load onto {device!r}: there is no such CUDA device. Use "cpu"')


def _to_hex(state: torch.Tensor) -> str:
    return ctypes.string_at(state.data_ptr(), state.numel()).hex()


def _from_hex(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def raw_random_state() -> list[torch.Tensor]:
    """The host's, and then each GPU's, of which there is none until CUDA starts."""
    return [
        found.get_state() for found in (torch.default_generator, *torch.cuda.default_generators)
    ]


def plain_random_state(raw: list[torch.Tensor]) -> Any:
    return {"cpu": _to_hex(raw[0]), "cuda": [_to_hex(state) for state in raw[1:]]}


def set_random_state(state: Any) -> None:
    torch.set_rng_state(_from_hex(state["cpu"]))
    for device, text in enumerate(state["cuda"][: torch.cuda.device_count()]):
        # Before CUDA starts, an earlier manual_seed() would be replayed after this.
        torch.cuda.init()
        torch.cuda.set_rng_state(_from_hex(text), device)
