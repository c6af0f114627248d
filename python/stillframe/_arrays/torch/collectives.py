"""Whether the job's own collectives can be trusted.

NCCL does not fail the caller of a collective that it aborts. The kernel ends, and the rank runs on
with whatever the output holds. PyTorch's watchdog notes the error before it aborts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

from stillframe._binding.errors import warn

_aborted = False
_excused: list[Any] = []


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _groups() -> list[Any]:
    return list(distributed.distributed_c10d._world.pg_map)


def collectives_so_far() -> Any:
    """Differs once this process has started another. Where that is unknown, it always does."""
    try:
        return [group._get_sequence_number_for_group() for group in _groups()]
    except (AttributeError, RuntimeError):
        return object()


def _nccl_backends() -> list[Any]:
    if not (is_distributed() and distributed.is_nccl_available()):
        return []
    gpu = torch.device("cuda")
    backends = (group._get_backend(gpu) for group in _groups() if gpu in group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each.
    backends = (getattr(backend, "wrapped_pg", backend) for backend in backends)
    return [backend for backend in backends if isinstance(backend, distributed.ProcessGroupNCCL)]


@functools.cache
def _warn_of_old_pytorch() -> None:
    warn(
        "this PyTorch cannot tell when NCCL has aborted a collective, so a snapshot could "
        "hold its garbage. Upgrade to 2.7 or later"
    )


def _failed_backends() -> list[Any]:
    backends = _nccl_backends()
    if backends and not hasattr(backends[0], "get_error"):
        _warn_of_old_pytorch()
        return []
    return [backend for backend in backends if backend.get_error().name != "SUCCESS"]


def failed_collective() -> str | None:
    """Any thread may ask."""
    if _aborted:
        return "the job has aborted a process group"
    for backend in _failed_backends():
        if not any(backend is other for other in _excused):
            return f"a collective of NCCL has failed ({backend.get_error().name})"
    return None


def excuse_failed_collectives() -> None:
    global _aborted
    _aborted, _excused[:] = False, _failed_backends()


def _note_aborts_by(kind: Any, method: str, aborts: Callable[..., Any]) -> None:
    """An abort that the job asks for leaves no error behind."""
    if method not in vars(kind):
        return
    own = getattr(kind, method)

    @functools.wraps(own)
    def noted(group: Any, *arguments: Any, **options: Any) -> Any:
        global _aborted
        _aborted |= bool(aborts(*arguments, **options))
        return own(group, *arguments, **options)

    setattr(kind, method, noted)


def _shrink_aborts(ranks_to_exclude: Any, shrink_flags: int = 0, *_: Any, **__: Any) -> int:
    """SHRINK_ABORT, the only flag, ends the collectives that are under way."""
    return shrink_flags


if distributed.is_available():
    for _name in ("ProcessGroup", "Backend", "ProcessGroupNCCL"):
        _kind = getattr(torch._C._distributed_c10d, _name, object)
        _note_aborts_by(_kind, "abort", lambda *_: True)
        _note_aborts_by(_kind, "shrink", _shrink_aborts)
