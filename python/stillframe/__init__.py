"""Checkpoints that do not stop training."""

from . import _workers
from ._checkpointer import Checkpointer
from ._errors import (
    DamagedError,
    DeniedError,
    Error,
    MismatchError,
    NotFoundError,
    RanksError,
    SupersededError,
    UnreachableError,
    UsageError,
)
from ._functions import Snapshot, load, save, snapshots
from ._native import VERSION as __version__
from ._pending import Pending

__all__ = [
    "Checkpointer",
    "DamagedError",
    "DeniedError",
    "Error",
    "MismatchError",
    "NotFoundError",
    "Pending",
    "RanksError",
    "Snapshot",
    "SupersededError",
    "UnreachableError",
    "UsageError",
    "__version__",
    "load",
    "save",
    "snapshots",
]

_workers.shield()
