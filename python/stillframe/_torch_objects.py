"""Reading the state of PyTorch's modules and optimizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _torch_loaders
from ._encode import Encoder, Handler, fits_json
from ._errors import UsageError
from ._table import TRAINED
from ._torch_modules import module_state


def unwrapped(module: Any) -> Any:
    """The model inside torch.compile and DDP, whose wrappers prefix every name."""
    while True:
        if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            module = module.module
        elif type(module).__name__ == "OptimizedModule":
            module = module._orig_mod
        else:
            return module


def _encode_module(encoder: Encoder, module: Any, path: str, depth: int) -> Any:
    # Lazy and meta modules get their values later, so there is nothing to check yet.
    if encoder.rehearsal:
        encoder.parameters += module.parameters()
        return None
    before, encoder.in_module = encoder.in_module, True
    node = encoder.encode(module_state(unwrapped(module)), path, depth + 1)
    encoder.in_module = before
    return node


def _is_json_key(key: Any) -> bool:
    return type(key) is str and "$" not in key and fits_json(key)


def _encode_optimizer(encoder: Encoder, optimizer: Any, path: str, depth: int) -> Any:
    encoder.optimizers[path] = optimizer
    if encoder.rehearsal:
        for group in getattr(optimizer, "param_groups", ()):
            encoder.parameters += group["params"]
        return None
    state = optimizer.state_dict()
    if type(state) is not dict or not all(map(_is_json_key, state)):
        return encoder.encode(state, path, depth + 1)
    # An optimizer that keeps more than the usual may also change its state at other times.
    usual = {"state", "param_groups"} >= set(state)
    flags = encoder.parameter_flags if usual else encoder.parameter_flags & TRAINED
    node, first = {}, len(encoder.names)
    for key, value in state.items():
        # Schedulers change the groups' tensors between optimizer steps.
        encoder.flags = flags if key == "state" else 0
        node[key] = encoder.encode(value, f"{path}/{key}" if path else key, depth + 1)
    encoder.flags = 0
    if usual:
        encoder.optimizer_rows.append(range(first, len(encoder.names)))
    return node


def handler_for(kind: type) -> Handler | None:
    if issubclass(kind, torch.nn.Module):
        return _encode_module
    if issubclass(kind, torch.optim.Optimizer):
        return _encode_optimizer
    return _torch_loaders.handler_for(kind)


def before_optimizer_steps(fence: Callable[[], None]) -> Callable[[], None]:
    """For every optimizer, since wrappers hide theirs. Returns what undoes it."""

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        fence()

    # A compiled optimizer must really call the hook, not trace it away.
    return register_optimizer_step_pre_hook(torch.compiler.disable(hook)).remove


def check_one_process() -> None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        ranks = distributed.get_world_size()
        if ranks > 1:
            raise UsageError(
                f"this job has {ranks} ranks, and this version's Checkpointer serves one process. "
                "Call stillframe.save() on one rank, and stillframe.load() on all"
            )
