"""Tells buffers, metrics and random state from parameters in a tree of bare tensors, for DCP."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stillframe._core.rank_differences import STATISTICS, WEIGHTS, entries, last_word

# A larger tensor counts as trained, which also has it stored once if all ranks hold the same.
_MOST_BYTES = 2**20


def untrained(tree: Mapping[str, Any]) -> list[torch.Tensor]:
    """An optimizer from get_state_dict() names its parameters. Without one, the dtype must do."""
    named: set[str] = set()
    leaves = list(_leaves(tree, "", named))

    def is_trained(key: str, tensor: torch.Tensor) -> bool:
        word = last_word(key)
        if tensor.requires_grad or tensor.numel() * tensor.itemsize > _MOST_BYTES:
            return True
        if key in named or word in WEIGHTS:
            return True
        return (
            not named and word not in STATISTICS and tensor.is_floating_point() and tensor.ndim > 0
        )

    return [tensor for key, tensor in leaves if not is_trained(key, tensor)]


def _leaves(value: Any, key: str, named: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors outside of optimizers, whose state may be flattened into "state.NAME.KIND"."""
    if isinstance(value, torch.Tensor):
        if key.startswith("state."):
            named.add(key.removeprefix("state.").rpartition(".")[0])
        else:
            yield key, value
    elif isinstance(value, dict) and {"state", "param_groups"} <= value.keys():
        lists = (group.get("params") for group in value["param_groups"] if isinstance(group, dict))
        named.update(name for names in lists for _, name in entries(names) if type(name) is str)
    elif isinstance(value, (dict, list, tuple)):
        for name, item in entries(value):
            yield from _leaves(item, str(name), named)
