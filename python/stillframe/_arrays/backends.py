"""Finds the module that knows a value's framework, without importing one that is not in use."""

import functools
import importlib
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from stillframe._binding.errors import Error

NAMES = ("torch", "numpy")


class Stateful(NamedTuple):
    """How to read and set the state of an object."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


@functools.cache
def named(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"stillframe._{name}")
    except ImportError as error:
        raise Error(
            f"the snapshot holds {name} values, and {name} cannot be imported ({error}). Run: "
            f"pip install {name}"
        ) from error


def if_in_use(name: str) -> ModuleType | None:
    return named(name) if sys.modules.get(name) else None


def in_use() -> list[ModuleType]:
    return [module for name in NAMES if (module := if_in_use(name))]


def of_array(value: Any) -> ModuleType | None:
    for name in NAMES:
        if (module := if_in_use(name)) and isinstance(value, module.Array):
            return module
    return None


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, type):
        return None
    try:
        if all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")):
            return Stateful(value.state_dict, value.load_state_dict)
    except KeyError:  # a config whose attributes are its keys
        return None
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Stateful(value.getstate, value.setstate)
    for module in in_use():
        if found := module.generator(value):
            return Stateful(*found)
    return None
