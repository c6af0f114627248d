"""Checkpoints that do not stop training."""

from stillframe._binding.errors import (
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
from stillframe._binding.native import VERSION as __version__
from stillframe._binding.pending import Pending
from stillframe._core import worker_signals
from stillframe._core.checkpointer import Checkpointer
from stillframe._core.functions import Snapshot, load, save, snapshots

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

# Tracebacks and pickles then name the classes as users do.
for _public in (globals()[name] for name in __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__

worker_signals.shield()
