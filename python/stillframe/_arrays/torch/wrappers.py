"""Refuses a wrapper whose real state is out of reach, and which would only seem to resume."""

import gc
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from stillframe._arrays import backends
from stillframe._arrays.torch.deepspeed.entries import Counters
from stillframe._arrays.torch.deepspeed.internals import has_partitioned_any, is_placeholder
from stillframe._arrays.torch.deepspeed.optimizer import ZeroOptimizer
from stillframe._arrays.torch.fsdp import reshard_modules
from stillframe._binding.errors import UsageError
from stillframe._core.rank_differences import below, entries

_DEEPSPEED = (
    "DeepSpeed's state is reached only through its engine. Make that an entry at the top of the "
    'state, as in {"model": engine}, and make the Checkpointer after deepspeed.initialize()'
)
_PIPELINE = "a stage or a schedule has no state of its own. Put the stage's .submod there"

# By a class's package and name: the cause, and the remedy.
_REFUSED = {
    ("deepspeed", "DeepSpeedEngine"): _DEEPSPEED,
    ("deepspeed", "DeepSpeedOptimizer"): _DEEPSPEED,
    ("deepspeed", "DeepSpeedDataLoader"): (
        "it starts each pass anew, and cannot say where it is. Use a torch.utils.data.DataLoader"
    ),
    ("megatron", "DistributedOptimizer"): (
        "its state_dict() leaves out the master weights and their moments. Use Megatron's own "
        "checkpoints"
    ),
    ("torch", "_PipelineStageBase"): _PIPELINE,
    ("torch", "_PipelineSchedule"): _PIPELINE,
}


def refuse_hidden_state(state: Mapping[str, Any]) -> None:
    things = dict(_things(dict(state)))
    for path, thing in things.items():
        parts = list(thing.modules()) if isinstance(thing, torch.nn.Module) else [thing]
        reshard_modules(parts)
        for part in parts:
            if why := _why_refused(type(part)):
                verb = "is" if part is thing else "holds"
                raise _refusal(path, f"it {verb} a {type(part).__name__}, and {why}")
    if engine := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None):
        _refuse_taken_over(things, engine)
    refuse_placeholders(state)
    for path, thing in things.items():
        if isinstance(thing, Optimizer) and not isinstance(thing, ZeroOptimizer):
            _refuse_wrapped(path, thing, things)
            _refuse_copies(path, thing, things)


def _refusal(path: str, why: str) -> UsageError:
    return UsageError(f"{path} could not be resumed: {why}")


def _things(value: Any) -> Iterator[tuple[str, Any]]:
    """All that is in the containers. The dry run refuses those that nest without end."""
    waiting, seen = deque([("", value)]), set()
    while waiting:
        path, value = waiting.popleft()
        if not isinstance(value, (dict, list, tuple, deque)):
            if not isinstance(value, (int, float, str, bytes)):
                yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += ((below(path, key), item) for key, item in entries(value))


def _why_refused(kind: type) -> str | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next(filter(None, map(_REFUSED.get, names)), None)


def _parameters(thing: Any) -> list[torch.Tensor]:
    if isinstance(thing, torch.nn.Module):
        return list(thing.parameters())
    if isinstance(thing, Optimizer):
        return [found for group in getattr(thing, "param_groups", ()) for found in group["params"]]
    return [thing] if isinstance(thing, torch.Tensor) else []


def _refuse_taken_over(things: dict[str, Any], kind: type) -> None:
    """Nothing leads from a model or an optimizer to the engine that has taken it over."""

    def taken_by(engine: Any) -> set[int]:
        return {id(vars(engine).get("client_optimizer")), *map(id, engine.parameters())}

    # An earlier engine of the same model, such as an evaluation's, may still be there.
    opened = [taken_by(thing.engine()) for thing in things.values() if isinstance(thing, Counters)]
    for engine in [found for found in gc.get_objects() if issubclass(type(found), kind)]:
        taken = taken_by(engine).difference(*opened)
        for path, thing in things.items():
            if thing is not None and not taken.isdisjoint(map(id, [thing, *_parameters(thing)])):
                raise _refusal(path, f"deepspeed.initialize() has taken it over, and {_DEEPSPEED}")


def refuse_placeholders(state: Mapping[str, Any]) -> None:
    """One empty tensor among others may be meant, as the kind that tells a module its device."""
    for name, entry in state.items() if has_partitioned_any() else ():
        things = [thing for _, thing in _things(entry) if not isinstance(thing, Optimizer)]
        for thing in list(things):
            if not isinstance(thing, torch.nn.Module) and backends.stateful(thing):
                things += (inner for _, inner in _things(getattr(thing, "__dict__", None)))
        weights = [found for thing in things for found in _parameters(thing)]
        empty = list(filter(is_placeholder, weights))
        if len(empty) > 1 or (len(weights) == len(empty) == 1 and empty[0] is not entry):
            raise _refusal(
                name,
                "its weights are empty, as in any copy of a model that ZeRO 3 has partitioned. "
                "Build it as the model was built, such as by a second from_pretrained()",
            )


def _refuse_wrapped(path: str, optimizer: Optimizer, things: dict[str, Any]) -> None:
    """PyTorch's own methods save and replace only the wrapper's attributes."""
    saves, loads = (
        getattr(getattr(optimizer, name), "__func__", None) is not getattr(Optimizer, name)
        for name in ("state_dict", "load_state_dict")
    )
    for name, value in vars(optimizer).items():
        for _, inner in _things(value) if name not in ("state", "param_groups") else ():
            if not isinstance(inner, Optimizer) or inner is optimizer:
                continue
            shared = getattr(optimizer, "state", None) is inner.state
            stored = any(inner is thing for thing in things.values())
            if not (stored or (loads and (saves or shared))):
                raise _refusal(
                    path,
                    f"{type(optimizer).__name__} does not save and load the {type(inner).__name__} "
                    f"that it wraps. Put its .{name} in the state",
                )


def _memory(tensor: Any) -> Any:
    """The same for a tensor and for what state_dict() detaches from it."""
    try:
        return getattr(tensor, "_local_tensor", tensor).untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, ValueError):
        return id(tensor)


def _refuse_copies(path: str, optimizer: Optimizer, things: dict[str, Any]) -> None:
    """Master weights that are not restored overwrite the model's at the first step."""
    owned = []
    trained: set[int] = set()
    for thing in things.values():
        if isinstance(thing, Optimizer):
            trained.update(map(id, _parameters(thing)))
        else:
            owned += _parameters(thing)
    stored = set(map(_memory, owned))
    copies = [tensor for tensor in _parameters(optimizer) if _memory(tensor) not in stored]
    left = [tensor for tensor in owned if tensor.requires_grad and id(tensor) not in trained]
    if not copies or not _are_copies(copies, left):
        return
    # Only now, since a state_dict() may have a side effect.
    for thing in things.values():
        if not isinstance(thing, torch.nn.Module) and (stateful := backends.stateful(thing)):
            found = _things(stateful.get())
            stored.update(_memory(item) for _, item in found if isinstance(item, torch.Tensor))
    if any(_memory(tensor) not in stored for tensor in copies):
        raise _refusal(
            path,
            "it trains copies of the model's parameters, such as master weights, and nothing in "
            "the state stores those. Put the list of them in the state too",
        )


def _are_copies(copies: list[torch.Tensor], originals: list[torch.Tensor]) -> bool:
    """One for each, or flattened, perhaps with padding."""
    copies, originals = (
        [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
        for tensors in (copies, originals)
    )
    shapes = {tensor.shape for tensor in originals}
    return bool(copies and originals) and all(t.shape in shapes or t.ndim == 1 for t in copies)
