"""Saving and restoring a model that ZeRO 3 has partitioned, or that has master weights."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from stillframe._arrays.torch.deepspeed import internals
from stillframe._arrays.torch.flat_shards import encode_flat_shards, remembering
from stillframe._arrays.torch.modules import module_state
from stillframe._arrays.torch.objects import unwrapped
from stillframe._binding.errors import UsageError
from stillframe._tree.encode import Encoder, Handler
from stillframe._tree.json_text import Rendered

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

# Nothing leads from a model to its engine.
_engines: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
# The ids of the parameters whose masters a restore takes from the snapshot.
restored_masters: "weakref.WeakKeyDictionary[Restore, set[int]]" = weakref.WeakKeyDictionary()


def note_engine(engine: Any) -> None:
    _engines[unwrapped(engine.module)] = weakref.ref(engine)


def cannot_forget_batches(what: str) -> UsageError:
    return UsageError(
        f"{what} between two batches of a step, since DeepSpeed would keep their gradients. Start "
        "the script again, and it resumes from the newest snapshot"
    )


def _is_partitioned(module: Any) -> bool:
    return internals.has_partitioned_any() and any(map(internals.shard_of, module.parameters()))


def _encode_parameters(encoder: Encoder, state: dict[str, Any], path: str) -> dict[str, Rendered]:
    nodes = {}
    for name, parameter in state.items():
        if shard := internals.shard_of(parameter):
            entry = {name: (shard, encoder.flags_of(parameter, True))}
            nodes[name] = Rendered(encode_flat_shards(encoder, entry, path, shard.flat)[name])
    return nodes


def encoding(ordinary: Handler) -> Handler:
    """Takes the handler of modules, to which a partitioned parameter would seem empty."""

    def encode(encoder: Encoder, module: Any, path: str, depth: int) -> Any:
        if encoder.dry_run or not _is_partitioned(module):
            return ordinary(encoder, module, path, depth)
        module = encoder.modules[path] = unwrapped(module)
        state = module_state(module)
        found = {name: p for name, p in state.items() if hasattr(p, "ds_tensor")}
        facts = path, list(found), [parameter.ds_id for parameter in found.values()]
        parts = [parameter.ds_tensor for parameter in found.values()]
        describe = partial(_encode_parameters, encoder, found, path)
        state.update(remembering(encoder, facts, parts, describe))
        before, encoder.in_module = encoder.in_module, True
        node = encoder.encode(state, path, depth + 1)
        encoder.in_module = before
        return node

    return encode


def planning(ordinary: Callable[..., None]) -> Callable[..., None]:
    """Takes the planner of modules, which knows only of the weights themselves."""

    def plan(restore: "Restore", module: Any, saved: Any, path: str) -> None:
        module = unwrapped(module)
        engine = _engines[module]() if "deepspeed" in sys.modules and module in _engines else None
        if engine is not None and internals.is_within_step(engine):
            raise cannot_forget_batches(f"{path} cannot be restored")
        if _is_partitioned(module):
            partitioned = list(filter(internals.shard_of, module.parameters()))
            restore.afterwards(path, partial(internals.drop_gathered, engine, partitioned))
        ordinary(restore, module, saved, path)
        if engine is not None:
            restore.finally_do(path, partial(_renew_masters, restore, engine, path))

    return plan


def _renew_masters(restore: "Restore", engine: Any, path: str) -> None:
    """Where only a weight was restored, its old master would overwrite it at the next step."""
    names = {id(p): name for name, p in unwrapped(engine.module).named_parameters()}
    restored = restored_masters.get(restore, ())
    for partition in internals.partitions_of(engine):
        for parameter, shard in partition.shards:
            if id(parameter) in restored or restore.leaves(f"{path}/{names[id(parameter)]}"):
                continue
            with torch.no_grad():
                own = internals.shard_of(parameter)
                weights = own.items() if own else parameter.reshape(-1)[shard.start : shard.end]
                shard.items().copy_(weights)
