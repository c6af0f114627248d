"""Reading the state of PyTorch's modules and optimizers."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stillframe._arrays.torch import bulk, partitioned
from stillframe._arrays.torch.loaders import position
from stillframe._arrays.torch.modules import module_state, outline
from stillframe._binding.table import TRAINED
from stillframe._core.saved_optimizers import PARTITION
from stillframe._tree.encode import (
    MANY,
    MAX_DEPTH,
    Encoder,
    Handler,
    parameter_ids,
    prefix_of,
    versions_node,
)
from stillframe._tree.json_text import Rendered, fits_json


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
    encoder.modules[path] = unwrapped(module)
    # Lazy and meta modules get their values later, so there is nothing to check yet.
    if encoder.dry_run:
        encoder.parameters += module.parameters()
        return None
    before, encoder.in_module = encoder.in_module, True
    module, depth = unwrapped(module), depth + 1
    node = _encode_ordinary_module(encoder, module, path, depth)
    node = node or encoder.encode(module_state(module), path, depth)
    encoder.in_module = before
    return node


def _encode_ordinary_module(encoder: Encoder, module: Any, path: str, depth: int) -> Any:
    """With the names of the walk before, while its outline is the same. None if it is unusual."""
    words, tensors = outline(module) or ([], [])
    if len(tensors) < MANY or depth + 2 >= MAX_DEPTH:
        return None
    facts = path, words
    known = encoder.recall(outline, facts)
    if not known:
        state = module_state(module)
        keys = list(state)
        if len(keys) != len(tensors) or not bulk.are_plain(keys):
            return None
        names, node = bulk.names_and_node(len(encoder.names), prefix_of(path, depth), keys)
        known = names, Rendered({"$ordered": node} | versions_node(encoder, state, path, depth))
    encoder.note(outline, facts, known)
    return known[1] if bulk.add_rows(encoder, tensors, known[0]) else None


def _optimizer_state(encoder: Encoder, optimizer: Any) -> Any:
    """Its state_dict(). PyTorch's own only numbers the parameters, as the walk before did."""
    own = vars(optimizer)
    if (
        type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
        or "state_dict" in own
        or own.get("_optimizer_state_dict_pre_hooks", True)
        or own.get("_optimizer_state_dict_post_hooks", True)
    ):
        return optimizer.state_dict()
    owners = list(map(id, optimizer.state))
    keys, numbers = encoder.remembered(_numbering, parameter_ids(optimizer), owners)
    if keys is None:
        return optimizer.state_dict()
    return {
        "state": dict(zip(keys, optimizer.state.values(), strict=True)),
        "param_groups": [
            {key: value for key, value in group.items() if key != "params"} | {"params": params}
            for group, params in zip(optimizer.param_groups, numbers, strict=True)
        ],
    }


def _numbering(groups: list[list[int]], owners: list[int]) -> tuple[list[int] | None, list[Any]]:
    """The state's keys and each group's "params". No keys if they are not just the parameters'."""
    numbers = {which: number for number, which in enumerate(chain.from_iterable(groups))}
    if len(numbers) < sum(map(len, groups)) or not numbers.keys() >= set(owners):
        return None, []
    params = [Rendered([numbers[which] for which in group]) for group in groups]
    return [numbers[which] for which in owners], params


def _zero_numbering(groups: list[list[int]], own: list[list[int]]) -> tuple[list[Any], list[int]]:
    by_group, numbers = partitioned.numbering(groups, own)
    return list(map(Rendered, by_group)), numbers


def _is_json_key(key: Any) -> bool:
    return type(key) is str and "$" not in key and fits_json(key)


def _encode_optimizer(encoder: Encoder, optimizer: Any, path: str, depth: int) -> Any:
    partitioned.refuse_unreachable(optimizer, path)
    encoder.optimizers[path] = optimizer
    if encoder.dry_run:
        for group in getattr(optimizer, "param_groups", ()):
            encoder.parameters += group["params"]
        return None
    local = partitioned.local_optimizer(optimizer)
    state = _optimizer_state(encoder, local)
    if local is not optimizer:
        ids = parameter_ids(optimizer), parameter_ids(local)
        state = partitioned.widened(
            optimizer, state, encoder.remembered(_zero_numbering, *ids), path
        )
    if type(state) is not dict or not all(map(_is_json_key, state)):
        return encoder.encode(state, path, depth + 1)
    # An optimizer that keeps more than the usual may also change its state at other times.
    usual = {"state", "param_groups", PARTITION} >= set(state)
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
    return position.handler_for(kind)


def before_optimizer_steps(fence: Callable[[], None]) -> Callable[[], None]:
    """For every optimizer, since wrappers hide theirs. Returns what undoes it."""

    def hook(optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure")
        if not callable(closure):
            return fence()

        # The closure runs the forward and backward passes, which are what hides the copy.
        def closure_then_fence(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            eager_fence()
            return loss

        return args, kwargs | {"closure": closure_then_fence}

    eager_fence = torch.compiler.disable(fence)

    # A compiled optimizer must really call the hook, not trace it away.
    return register_optimizer_step_pre_hook(torch.compiler.disable(hook)).remove
