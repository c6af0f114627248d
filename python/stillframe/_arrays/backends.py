"""Finds the backend for a value, without importing an array library that is not in use."""

import functools
import importlib
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from stillframe._arrays.protocol import ArrayBackend, TrainingBackend
from stillframe._binding.errors import Error

if TYPE_CHECKING:  # This has mypy check each backend against its protocol.
    from stillframe._arrays.numpy import backend as numpy_backend
    from stillframe._arrays.torch import backend as torch_backend

    _CHECKED: tuple[ArrayBackend, TrainingBackend] = (numpy_backend, torch_backend)

NAMES = ("torch", "numpy")

# A restore asks these questions several times for each tensor, and for each module's attributes.
_PLAIN = {type(None), bool, int, float, str, dict, list, tuple, set}
_by_array_type: dict[type, ArrayBackend] = {}


class Stateful(NamedTuple):
    """How to read and set the state of an object."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


@functools.cache
def named(name: str) -> ArrayBackend:
    try:
        return cast(ArrayBackend, importlib.import_module(f"{__package__}.{name}.backend"))
    except ImportError as error:
        raise Error(
            f"the snapshot holds {name} values, and {name} cannot be imported ({error}). Run: "
            f"pip install {name}"
        ) from error


def if_in_use(name: str) -> ArrayBackend | None:
    return named(name) if sys.modules.get(name) else None


def training() -> TrainingBackend:
    """For a value that only it can have made."""
    return cast(TrainingBackend, named("torch"))


def training_in_use() -> TrainingBackend | None:
    return training() if sys.modules.get("torch") else None


def pretrained_in_use() -> Any:
    """The backend for transformers' and PEFT's models, if the program may have one."""
    is_used = training_in_use() and (sys.modules.get("transformers") or sys.modules.get("peft"))
    return named("torch.pretrained") if is_used else None


def in_use() -> list[ArrayBackend]:
    return [module for name in NAMES if (module := if_in_use(name))]


def of_array(value: Any) -> ArrayBackend | None:
    kind = type(value)
    if kind in _PLAIN or kind in _by_array_type:
        return _by_array_type.get(kind)
    for name in NAMES:
        if (module := if_in_use(name)) and isinstance(value, module.Array):
            if issubclass(kind, module.Array):
                _by_array_type[kind] = module
            return module
    return None


def stateful(value: Any) -> Stateful | None:
    if type(value) in _PLAIN or isinstance(value, type):
        return None
    try:
        get = getattr(value, "state_dict", None)
        if callable(get) and callable(load := getattr(value, "load_state_dict", None)):
            return Stateful(get, load)
    except KeyError:  # a config whose attributes are its keys
        return None
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Stateful(value.getstate, value.setstate)
    for module in in_use():
        if found := module.generator(value):
            return Stateful(*found)
    return None
