"""The private parts of Accelerate that the adapter uses, and the set-ups that it refuses."""

import importlib.metadata
from collections.abc import Iterable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from stillframe._binding.errors import UsageError

_TESTED = {"accelerate": ("1.10", "1.16"), "transformers": ("4.57", "5.27")}

# Accelerator's lists of what it has prepared, by their names in the state.
PREPARED = {
    "model": "_models",
    "optim": "_optimizers",
    "sched": "_schedulers",
    "data": "_dataloaders",
    "custom": "_custom_objects",
}

# By Accelerate's DistributedType: the name, the cause, and what to use.
_REFUSED = {
    "MEGATRON_LM": ("Megatron-LM", "its engine keeps the state to itself", "DDP or FSDP2"),
    "FSDP": ("FSDP 1", "it flattens its parameters", "fsdp_version 2"),
    "XLA": ("XLA", "its tensors have no memory that can be read", "a CUDA GPU or the CPU"),
}


def unknown_version(package: str, what: str) -> UsageError:
    oldest, newest = _TESTED[package]
    return UsageError(
        f"{what}, so stillframe could not resume this run exactly. It is tested with {package} "
        f"{oldest} to {newest}, and this is {importlib.metadata.version(package)}. Run: pip "
        f"install '{package}=={newest}.*', or upgrade stillframe"
    )


def require(package: str, owner: Any, names: Iterable[str]) -> None:
    """For what a library does not promise to keep."""
    for name in names:
        if not hasattr(owner, name):
            raise unknown_version(package, f"{type(owner).__name__} has no {name}")


def check_setup(accelerator: Any) -> None:
    kind = accelerator.distributed_type.name
    if kind in _REFUSED and not getattr(accelerator, "is_fsdp2", False):
        name, cause, other = _REFUSED[kind]
        raise UsageError(
            f"stillframe cannot snapshot a run under {name}: {cause}. Use {other}, or {name}'s own "
            "checkpoints"
        )


def prepared_by(accelerator: Any) -> dict[str, list[Any]]:
    return {kind: getattr(accelerator, name) for kind, name in PREPARED.items()}


def inner_optimizer(optimizer: Any) -> Any:
    """The one whose step runs PyTorch's hooks, and so the fence. The wrapper has none."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
