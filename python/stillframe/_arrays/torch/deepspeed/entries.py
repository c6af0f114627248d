"""Stands an engine's model, optimizer, scheduler and counters in its place in a state."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from stillframe._arrays.torch.deepspeed import internals, model
from stillframe._arrays.torch.deepspeed.optimizer import ZeroOptimizer
from stillframe._arrays.torch.script.schedulers import inner_scheduler
from stillframe._binding.errors import UsageError, unstorable


class Counters:
    """The engine's counts of steps, and its loss scale."""

    def __init__(self, engine: Any, path: str) -> None:
        # In a function, so that no search of an object's attributes goes through the engine.
        self.engine: Callable[[], Any] = lambda: engine
        self._path = path

    def state_dict(self) -> dict[str, Any]:
        engine = self.engine()
        if internals.is_within_step(engine):
            raise unstorable(
                self._path,
                "the engine is between two batches of a step, whose gradients a snapshot would "
                "lack. Call step() and save() only after the last batch of an optimizer step",
            )
        scaler, names = internals.loss_scale(engine)
        counts = {name: getattr(engine, name) for name in internals.COUNTERS}
        return counts | {"loss_scale": {name: getattr(scaler, name) for name in names}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        engine = self.engine()
        for name in internals.COUNTERS:
            setattr(engine, name, saved[name])
        # A job on other ranks may take another number of batches for a step.
        engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()
        scaler, names = internals.loss_scale(engine)
        for name in saved["loss_scale"].keys() & names:
            setattr(scaler, name, saved["loss_scale"][name])


def with_engines_opened(state: Any) -> Any:
    """The state itself if it has no engine. Else a view, which follows later changes to it."""
    entries: dict[str, Any] = {}
    for name, value in state.items() if isinstance(state, Mapping) else ():
        if internals.is_engine(value):
            entries |= _entries_of(value, name, state)
    return ChainMap(entries, state) if entries else state


def _entries_of(engine: Any, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    try:
        if used := internals.why_out_of_reach(engine):
            raise UsageError(
                f"{name} could not be resumed: its DeepSpeed engine uses {used}, which keeps state "
                "that stillframe cannot reach. Turn that off, or use the engine's save_checkpoint()"
            )
        optimizer = internals.own_optimizer(engine)
        if internals.has_masters(engine):
            optimizer = ZeroOptimizer(engine, name)
        # Each part, and the objects by which a script may know it.
        parts = {
            "optimizer": (optimizer, engine.optimizer, engine.basic_optimizer),
            "scheduler": (engine.lr_scheduler,),
            "scaler": (internals.grad_scaler(engine),),
            "counters": (Counters(engine, name),),
        }
    except AttributeError as error:
        raise UsageError(
            f"{name} is an engine of a DeepSpeed that stillframe does not know ({error}). Use "
            "DeepSpeed 0.20, or upgrade stillframe"
        ) from error
    model.note_engine(engine)
    entries = {name: engine.module}
    for kind, (part, *aliases) in parts.items():
        known = {id(thing) for thing in (part, *aliases) if thing is not None}
        given = [key for key, value in state.items() if id(inner_scheduler(value)) in known]
        if not given and part is not None and f"{name}.{kind}" in state:
            raise UsageError(f"the engine's {kind} is stored as {name}.{kind}. Rename that entry")
        if given or part is not None:
            first, *others = given or [f"{name}.{kind}"]
            entries |= {first: part} | dict.fromkeys(others)
    return entries
