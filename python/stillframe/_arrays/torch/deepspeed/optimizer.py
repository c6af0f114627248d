"""Saving and restoring an engine's master weights and moments, by their parameters' names.

So another number of ranks, or another stage of ZeRO, finds its own ranges of them.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from stillframe._arrays.torch.deepspeed import internals
from stillframe._arrays.torch.deepspeed.internals import Partition
from stillframe._arrays.torch.deepspeed.model import restored_masters
from stillframe._arrays.torch.flat_shards import encode_flat_shards, remembering
from stillframe._arrays.torch.objects import unwrapped
from stillframe._arrays.torch.script.options import options_of
from stillframe._binding.errors import UsageError
from stillframe._binding.table import STABLE
from stillframe._tree.decode import Stored
from stillframe._tree.encode import Encoder
from stillframe._tree.json_text import Rendered

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

_MASTERS, _MOMENTS, _PARTITIONS = "masters", "moments", "partitions"


class ZeroOptimizer(torch.optim.Optimizer):
    """Stands for an engine's optimizer. Its groups and its state are the inner optimizer's own."""

    def __init__(self, engine: Any, model_path: str) -> None:
        inner = engine.optimizer.optimizer
        self.engine: Callable[[], Any] = lambda: engine
        self.model_path = model_path
        self.kind = type(inner).__name__
        self.partitions = internals.partitions_of(engine)
        self.names = {id(p): name for name, p in unwrapped(engine.module).named_parameters()}
        if any(id(p) not in self.names for part in self.partitions for p, _ in part.shards):
            raise UsageError(
                f"{model_path} could not be resumed: its engine trains a parameter that is not in "
                "its model. Make that an attribute of the model"
            )

    def __getattr__(self, name: str) -> Any:
        """Loading one of DeepSpeed's own checkpoints replaces these."""
        if name in ("param_groups", "state", "defaults"):
            return getattr(self.engine().optimizer.optimizer, name)
        raise AttributeError(name)

    def state_dict(self) -> dict[str, Any]:
        return {"param_groups": options_of(self.param_groups)}

    def members(self) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in self.param_groups]
        for partition in self.partitions:
            groups[partition.group] += (self.names[id(p)] for p, _ in partition.shards)
        return groups

    @cached_property
    def layout(self) -> int:
        """The same wherever each partition holds the same ranges."""
        ranges = [
            (self.names[id(parameter)], shard.start, shard.end, shard.at, shard.flat.numel())
            for partition in self.partitions
            for parameter, shard in partition.shards
        ]
        return zlib.crc32(ascii(ranges).encode())


def _state_of(partition: Partition) -> dict[str, Any]:
    state: dict[str, Any] = partition.optimizer.state.get(partition.master, {})
    return state


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and not value.ndim)


def _has_moments(partition: Partition, key: str, value: Any) -> bool:
    """Whether a value of the state has one item for each of the master's."""
    is_alike = type(value) is torch.Tensor and value.shape == partition.master.shape
    return is_alike and key != "step" and value.is_floating_point() and value.is_contiguous()


def _is_divisible(optimizer: ZeroOptimizer) -> bool:
    """Not so a state with factors or blocks of its own, such as an 8-bit optimizer's."""
    if any(group.get("use_muon") for group in optimizer.param_groups):
        return False
    return all(
        part.optimizer.state is optimizer.state
        and all(_has_moments(part, k, v) or _is_number(v) for k, v in _state_of(part).items())
        for part in optimizer.partitions
    )


def _is_the_weights(partition: Partition) -> bool:
    """In float32, ZeRO 3 steps the model's own memory."""
    first = internals.local_part(partition.shards[0][0])
    return bool(first.data_ptr() == partition.master.data_ptr())


# ---- Saving ----


def _encode_ranges(
    encoder: Encoder, optimizer: ZeroOptimizer, moments: list[dict[str, Any]], path: str
) -> tuple[dict[str, Any], list[Rendered]]:
    """All that stays the same from step to step: the tensors' nodes, and the groups' members."""
    masters: list[Any] = []
    by_key: dict[str, list[Any]] = defaultdict(list)
    for part, own in zip(optimizer.partitions, moments, strict=True):
        shards = {optimizer.names[id(p)]: (s, encoder.flags_of(p, True)) for p, s in part.shards}
        masters += encode_flat_shards(encoder, shards, f"{path}/{_MASTERS}", part.master).items()
        for key, flat in own.items():
            where = f"{path}/{_MOMENTS}/{key}"
            by_key[key] += encode_flat_shards(encoder, shards, where, flat).items()
    nodes = {
        _MASTERS: Rendered({"$dict": masters}),
        _MOMENTS: {key: Rendered({"$dict": pairs}) for key, pairs in by_key.items()},
    }
    return nodes, list(map(Rendered, optimizer.members()))


def encode_optimizer(encoder: Encoder, optimizer: ZeroOptimizer, path: str, depth: int) -> Any:
    encoder.optimizers[path] = optimizer
    if encoder.dry_run:
        return None
    first, is_divisible = len(encoder.names), _is_divisible(optimizer)
    flats, moments, partitions = [], [], []
    for part in optimizer.partitions:
        rest = dict(_state_of(part))
        keys = [key for key in rest if is_divisible and _has_moments(part, key, rest[key])]
        moments.append({key: rest.pop(key) for key in keys})
        flats += [part.master, *moments[-1].values()]
        partitions.append({"group": part.group, "state": rest})
    describe = partial(_encode_ranges, encoder, optimizer, moments, path)
    nodes, members = remembering(encoder, (path, list(map(list, moments))), flats, describe)
    groups = zip(options_of(optimizer.param_groups), members, strict=True)
    state = {
        "class": optimizer.kind,
        "param_groups": [options | {"params": names} for options, names in groups],
        "layout": None if is_divisible else optimizer.layout,
    }
    node = encoder.encode(state | nodes, path, depth + 1)
    # Muon changes its momentum before the optimizer's step, and so before the fence.
    is_early = any(group.get("use_muon") for group in optimizer.param_groups)
    encoder.flags = encoder.parameter_flags & ~(STABLE * is_early)
    node[_PARTITIONS] = encoder.encode(partitions, f"{path}/{_PARTITIONS}", depth + 1)
    encoder.flags = 0
    encoder.optimizer_rows.append(range(first, len(encoder.names)))
    return node


# ---- Restoring ----


def is_saved_optimizer(saved: Any) -> bool:
    return isinstance(saved, dict) and {_MASTERS, _MOMENTS, _PARTITIONS} <= saved.keys()


def _why_not(optimizer: Any, saved: dict[str, Any], keeps_state: bool) -> str | None:
    if not isinstance(optimizer, ZeroOptimizer):
        return "has DeepSpeed's master weights in the snapshot, and not here"
    if not is_saved_optimizer(saved):
        return "has DeepSpeed's master weights here, and not in the snapshot"
    if saved["class"] != optimizer.kind:
        return f"is another optimizer: {optimizer.kind} here, and {saved['class']} in the snapshot"
    theirs = [set(group["params"]) for group in saved["param_groups"]]
    if (ours := list(map(set, optimizer.members()))) != theirs:
        sizes = [list(map(len, groups)) for groups in (ours, theirs)]
        return f"has other groups: of {sizes[0]} parameters here, and {sizes[1]} in the snapshot"
    is_divisible = saved["layout"] is None and _is_divisible(optimizer)
    is_fresh = not any(partition["state"] for partition in saved[_PARTITIONS])
    if not (keeps_state or is_divisible or is_fresh) and saved["layout"] != optimizer.layout:
        return (
            f"is a {optimizer.kind}, whose state fits only the ranks and the settings of ZeRO that "
            "saved it"
        )
    return None


def plan_optimizer(restore: "Restore", optimizer: Any, saved: dict[str, Any], path: str) -> None:
    # The other optimizers' name for the moments, which the remedies for a changed script give.
    keeps_state = restore.skips(f"{path}/state") | restore.skips(f"{path}/{_MOMENTS}")
    if problem := _why_not(optimizer, saved, keeps_state):
        restore.differs(path, problem)
        return
    if not restore.skips(f"{path}/{_MASTERS}"):
        _plan_masters(restore, optimizer, saved[_MASTERS], path)
    states = [] if keeps_state else _plan_states(restore, optimizer, saved, path)
    options = options_of(optimizer.param_groups)
    if restore.resumes and not restore.skips(where := f"{path}/param_groups"):
        taken = restore.spliced(options, options_of(saved["param_groups"]), where)
        options = restore.adopt(options, taken)

    def load() -> None:
        for group, values in zip(optimizer.param_groups, restore.finished(options), strict=True):
            group.update(values)
        for part, state in zip(optimizer.partitions, restore.finished(states), strict=False):
            # Several partitions may have taken one saved count of steps.
            counts = {k: v.clone() for k, v in state.items() if torch.is_tensor(v) and not v.ndim}
            part.optimizer.state.pop(part.master, None)
            if state:
                part.optimizer.state[part.master] = state | counts
        internals.after_loading(optimizer.engine().optimizer)

    restore.afterwards(path, load)


def _plan_masters(restore: "Restore", optimizer: Any, saved: dict[str, Any], path: str) -> None:
    """A master goes with its weight, so it stays as it is if that does."""
    model_path, restored = optimizer.model_path, restored_masters.setdefault(restore, set())
    if not restore.covers(model_path, unwrapped(optimizer.engine().module)):
        return
    for part in optimizer.partitions:
        for parameter, shard in () if _is_the_weights(part) else part.shards:
            name = optimizer.names[id(parameter)]
            where = f"{path}/{_MASTERS}/{name}"
            if not (restore.leaves(f"{model_path}/{name}") or restore.skips(where)):
                restore.fill_shard(shard, saved[name], where)
                restored.add(id(parameter))


def _plan_states(restore: "Restore", optimizer: Any, saved: dict[str, Any], path: str) -> list[Any]:
    theirs = saved[_PARTITIONS]
    if [part["group"] for part in theirs] != [part.group for part in optimizer.partitions]:
        # Only counts are left in them, and those are alike within a group.
        by_group = {part["group"]: part for part in theirs}
        theirs = [by_group[part.group] for part in optimizer.partitions]
    states = []
    for part, other in zip(optimizer.partitions, theirs, strict=True):
        live, state = _state_of(part), {}
        groups = optimizer.param_groups[part.group], saved["param_groups"][part.group]
        for key, value in other["state"].items():
            state[key] = restore.adopt(live.get(key), value, _device_for(value, part, *groups))
        for key, tensors in saved[_MOMENTS].items():
            names = [optimizer.names[id(parameter)] for parameter, _ in part.shards]
            if names[0] not in tensors:
                continue
            dtype = getattr(torch, tensors[names[0]].dtype)
            flat: Any = live.get(key)
            if not _has_moments(part, key, flat) or flat.dtype != dtype:
                flat = torch.zeros_like(part.master, dtype=dtype)
            state[key] = flat
            for name, (_, shard) in zip(names, part.shards, strict=True):
                where = f"{path}/{_MOMENTS}/{key}/{name}"
                if not (restore.leaves(f"{optimizer.model_path}/{name}") or restore.skips(where)):
                    restore.fill_shard(shard.within(flat), tensors.get(name), where)
        states.append(state)
    return states


def _device_for(saved: Any, partition: Partition, group: Any, saved_group: Any) -> Any:
    """PyTorch keeps a count of steps on the host, unless the optimizer is fused or capturable."""
    is_fused, was_fused = (g.get("fused") or g.get("capturable") for g in (group, saved_group))
    is_count = isinstance(saved, Stored) and not saved.shape and (saved.device < 0 or was_fused)
    return "cpu" if is_count and not is_fused else partition.master.device
