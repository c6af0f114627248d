"""Which GPU a stored tensor or random state goes to."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch

from stillframe._binding.errors import UsageError, warn
from stillframe._binding.native import HOST
from stillframe._tree.decode import Stored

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


def raw_random_state() -> tuple[torch.Tensor, list[torch.Tensor], int | None]:
    """The host's, each GPU's, and the current GPU. There is none until CUDA starts."""
    host = torch.default_generator.get_state()
    if not torch.cuda.is_initialized():
        return host, [], None
    # The generators answer faster than the function that asks them.
    gpus = [generator.get_state() for generator in torch.cuda.default_generators]
    return host, gpus or torch.cuda.get_rng_state_all(), torch.cuda.current_device()


def plain_random_state(raw: tuple[torch.Tensor, list[torch.Tensor], int | None]) -> Any:
    host, gpus, current = raw
    state = {"cpu": _to_hex(host), "cuda": list(map(_to_hex, gpus))}
    return state if current is None else state | {"device": current}


def gpu_moves(state: Any, pairs: Iterable[tuple[int, int]] = ()) -> dict[int, int]:
    """Where the saved rank's GPUs are now. `pairs` are its tensors' saved and live devices.

    Those count first, since a script may never set the current device, or do so later.
    """
    if "device" not in state:
        return {}
    moves: dict[int, int] = {}
    for saved, live in pairs:
        if HOST not in (saved, live):
            moves.setdefault(saved, live)
    if not moves and torch.cuda.is_initialized():
        return {state["device"]: torch.cuda.current_device()}
    return moves


def set_random_state(state: Any) -> None:
    torch.set_rng_state(_from_hex(state["cpu"]))
    saved = dict(enumerate(state["cuda"]))
    moves = state["moves"] if "moves" in state else gpu_moves(state)
    texts = {device: text for device, text in saved.items() if device not in moves}
    texts |= {moves[device]: text for device, text in saved.items() if device in moves}
    for device, text in texts.items():
        if device < torch.cuda.device_count():
            # Before CUDA starts, an earlier manual_seed() would be replayed after this.
            torch.cuda.init()
            torch.cuda.set_rng_state(_from_hex(text), device)
