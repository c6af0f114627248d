"""Mappings and sequences of other classes, such as Hydra's. They are stored as dicts and lists."""

import sys
from array import array
from collections import Counter, OrderedDict, UserString, defaultdict, deque
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import nullcontext
from enum import Enum
from typing import Any

from stillframe._arrays import backends
from stillframe._tree.classes import by_class

_OWN_FORMAT = (dict, OrderedDict, Counter, defaultdict, list)
_NO_LISTS = (str, bytes, bytearray, memoryview, range, tuple, deque, array, UserString, Enum)
_CONTENTS = ("data", "maps")  # of UserDict, UserList and ChainMap


@by_class
def is_config(kind: type) -> bool:
    if kind in _OWN_FORMAT or issubclass(kind, _NO_LISTS) or hasattr(kind, "load_state_dict"):
        return False
    return issubclass(kind, (Mapping, Sequence))


def _omegaconf(config: Any) -> Any:
    module = sys.modules.get("omegaconf")
    return module if module and module.OmegaConf.is_config(config) else None


def keys_of(config: Any) -> list[Any]:
    return list(config.keys() if isinstance(config, Mapping) else range(len(config)))


def item_of(config: Any, key: Any) -> Any:
    """An interpolation's result. A missing value, or one that does not resolve, is its text."""
    if not (omegaconf := _omegaconf(config)):
        return config[key]
    try:
        return config[key]
    except omegaconf.errors.OmegaConfBaseException:
        return omegaconf.OmegaConf.to_container(config, resolve=False)[key]


def plain(config: Any) -> Any:
    """A dict or a list of its own items."""
    items = {key: item_of(config, key) for key in keys_of(config)}
    return items if isinstance(config, Mapping) else list(items.values())


def hidden_state(config: Any) -> str | None:
    """An attribute that its items would leave out, such as a replay buffer's position."""
    keys = keys_of(config) if isinstance(config, Mapping) else ()
    for name, value in getattr(config, "__dict__", {}).items():
        is_public = not name.startswith("_") and name not in _CONTENTS
        is_state = type(value) in (int, float) or backends.of_array(value)
        if name not in keys and (is_public or is_state):
            return str(name)
    return None


def is_writable(config: Any) -> bool:
    omegaconf = _omegaconf(config)
    is_locked = omegaconf and omegaconf.OmegaConf.is_readonly(config)
    return isinstance(config, (MutableMapping, MutableSequence)) and not is_locked


def is_derived(config: Any, key: Any) -> bool:
    omegaconf = _omegaconf(config)
    return bool(omegaconf and omegaconf.OmegaConf.is_interpolation(config, key))


def unlocked(config: Any) -> Any:
    """Hydra's configs take no new keys, but inside open_dict()."""
    omegaconf = _omegaconf(config)
    return omegaconf.open_dict(config) if omegaconf else nullcontext()
