"""Notes the random numbers that a loader draws, so that a resumed one can draw them again.

A generator's state is kept as text, which costs a step nothing to copy and little to store.
"""

import json
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from stillframe._arrays import backends
from stillframe._arrays.backends import Stateful
from stillframe._tree import classes

Generators = dict[str, Stateful]
FIRST_CALLS = 2  # iter() and the first next(), where nearly all shuffling is done
_DEPTH, _OBJECTS_SEARCHED = 8, 256  # at each depth


def global_generators() -> Generators:
    found = {
        "python": Stateful(random.getstate, random.setstate),
        "torch": Stateful(torch.get_rng_state, torch.set_rng_state),
    }
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = Stateful(partial(numpy.random.get_state, False), numpy.random.set_state)
    return found


def generators_in(owners: Mapping[str, Any]) -> Generators:
    """Those that they hold, in a wrapped dataset or a transform too, each under its nearest path.

    An owner with a state answers for its own.
    """
    found: Generators = {}
    seen = set(map(id, owners.values()))
    level = [pair for pair in owners.items() if not hasattr(type(pair[1]), "state_dict")]
    for _ in range(_DEPTH):
        held = [(f"{path}.{key}", item) for path, owner in level for key, item in _held_by(owner)]
        level = []
        for path, item in held:
            if type(item) in classes.ATOMS or id(item) in seen:
                continue
            seen.add(id(item))
            if _is_generator(item) and (generator := backends.stateful(item)):
                found[path] = generator
            elif len(level) < _OBJECTS_SEARCHED:
                level.append((path, item))
    return found


def _held_by(owner: Any) -> Iterable[tuple[Any, Any]]:
    """A long container holds the data, and code holds what the whole program shares."""
    if type(owner) in (list, tuple, dict):
        items = owner.items() if type(owner) is dict else enumerate(owner)
        is_short = len(owner) <= _OBJECTS_SEARCHED
        return [pair for pair in items if type(pair[0]) in (str, int)] if is_short else ()
    if isinstance(owner, (partial, MethodType)):
        return [(name, getattr(owner, name, None)) for name in ("args", "keywords", "__self__")]
    if isinstance(owner, (type, ModuleType, FunctionType)):
        return ()
    return list(getattr(owner, "__dict__", {}).items())


def _is_generator(value: Any) -> bool:
    """On the CPU, since a forked worker may not touch a GPU."""
    if isinstance(value, torch.Generator):
        return value.device.type == "cpu"
    return isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")


def read(generators: Generators) -> dict[str, Any]:
    return {name: _comparable(generator.get()) for name, generator in generators.items()}


def _comparable(state: Any) -> Any:
    if type(state) is dict:
        return backends.named("numpy").plain_random_state(state)
    return state if type(state) is tuple else state.numpy().tobytes()


def as_text(state: Any) -> str:
    return state.hex() if type(state) is bytes else json.dumps(state, separators=(",", ":"))


def texts(generators: Generators) -> dict[str, str]:
    return {name: as_text(state) for name, state in read(generators).items()}


def write(generators: Generators, states: Mapping[str, str]) -> None:
    for name in generators.keys() & states.keys():
        text = states[name]
        if text.startswith("{"):
            generators[name].set(json.loads(text))
        elif text.startswith("["):
            version, words, gaussian = json.loads(text)
            generators[name].set((version, tuple(words), gaussian))
        else:
            generators[name].set(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))


@contextmanager
def undone(generators: Generators) -> Iterator[None]:
    """The block leaves them as it found them."""
    before = texts(generators)
    try:
        yield
    finally:
        write(generators, before)


def under(prefix: int, states: Mapping[str, str]) -> dict[str, str]:
    """The states of one call or worker. They are kept flat, as "3 torch", to be copied fast."""
    start = f"{prefix} "
    return {key[len(start) :]: text for key, text in states.items() if key.startswith(start)}


class Tape:
    """The states with which the numbered calls of one pass drew: the first, and `window` more.

    A call that the saved tape has seen gets the same states. The caller sets them right after.
    """

    def __init__(self, own: Generators, window: int, saved: Mapping[str, Any]) -> None:
        self.notes: dict[str, str] = saved.get("draws", {})  # replaced, and never changed
        self.calls = self._replayed = saved.get("calls", 0)
        self.generators = own | global_generators()
        self._own, self._window = own, window
        self._left: dict[str, Any] = {}  # each generator as the latest draw left it

    def call(self, number: int, function: Callable[[], Any], may_use_globals: bool = True) -> Any:
        self.calls = max(self.calls, number + 1)
        is_first = number < FIRST_CALLS
        generators = self.generators if is_first or may_use_globals else self._own
        if not generators:
            return function()
        before = found = read(generators)
        if number < self._replayed:
            moved = {n: as_text(s) for n, s in self._left.items() if found.get(n, s) != s}
            if wanted := moved | under(number, self.notes):
                write(generators, wanted)
                before = read(generators)
        try:
            return function()
        finally:
            for name, state in read(generators).items():
                if state == before[name]:
                    if before is not found and state != found[name]:  # it was set in vain
                        write(generators, {name: as_text(found[name])})
                    continue
                # A generator that nothing else draws from comes to the same state by itself.
                if number >= self._replayed and (is_first or self._left.get(name) != before[name]):
                    self._note(number, name, before[name])
                self._left[name] = state

    def _note(self, number: int, name: str, state: Any) -> None:
        notes = self.notes | {f"{number} {name}": as_text(state)}
        numbers = {key: int(key.partition(" ")[0]) for key in notes}
        dropped = sorted({n for n in numbers.values() if n >= FIRST_CALLS})[: -self._window]
        self.notes = {key: text for key, text in notes.items() if numbers[key] not in dropped}
