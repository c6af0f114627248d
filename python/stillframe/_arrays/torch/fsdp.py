"""What FSDP2 leaves on its modules between two steps."""

from collections.abc import Iterable
from typing import Any


def _fully_sharded(modules: Iterable[Any]) -> list[Any]:
    return [module for module in modules if hasattr(type(module), "_get_fsdp_state")]


def reshard_modules(modules: Iterable[Any]) -> bool:
    """An evaluation leaves gathered parameters in the place of the shards. True under FSDP2."""
    sharded = _fully_sharded(modules)
    for module in sharded:
        module.reshard()
    return bool(sharded)


def forget_unreduced(modules: Iterable[Any]) -> None:
    """While gradients add up, it keeps them on the gathered parameters, out of sight."""
    for module in _fully_sharded(modules):
        if group := getattr(module._get_fsdp_state(), "_fsdp_param_group", None):
            group._partial_reduce_output = None
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
