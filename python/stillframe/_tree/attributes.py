"""Puts back the configs and objects that an object's load_state_dict() replaces with plain data.

A scheduler loads with __dict__.update(). It would get a dict where it had Hydra's config, and a
state where it had another scheduler or a generator.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from stillframe._arrays import backends
from stillframe._tree import classes, configs
from stillframe._tree.matching import entries, same

_DEPTH_SEARCHED, _ITEMS_SEARCHED = 32, 1000

Path = tuple[Any, ...]


def _inside(value: Any) -> Any:
    if backends.stateful(value):
        return getattr(value, "__dict__", None)
    is_long = isinstance(value, (dict, list, tuple)) and len(value) > _ITEMS_SEARCHED
    return None if is_long else entries(value)


def find(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Before the load: each config and object, with the attributes and keys that lead to it."""
    seen = seen or {id(value)}
    for key, item in list((_inside(value) or {}).items()):
        # Each module has a dozen empty dicts of hooks.
        is_empty = type(item) in (dict, OrderedDict, set) and not item
        if is_empty or type(item) in classes.ATOMS or backends.of_array(item):
            continue
        is_config = configs.is_config(type(item))
        if is_config or backends.stateful(item):
            yield (*path, key), item
        if not is_config and id(item) not in seen and len(path) < _DEPTH_SEARCHED:
            seen.add(id(item))
            yield from find(item, (*path, key), seen)


def put_back(root: Any, found: list[tuple[Path, Any]]) -> None:
    for (*above, key), part in found:
        holder = root
        for step in above:
            holder = (_inside(holder) or {}).get(step)
        loaded = (_inside(holder) or {}).get(key)
        if loaded is part or not _takes(part, loaded):
            continue
        if backends.stateful(holder):
            vars(holder)[key] = part
        elif classes.is_mutable_record(type(holder)):
            classes.set_fields(holder, classes.fields_of(holder) | {key: part})
        elif isinstance(holder, (dict, list)):
            holder[key] = part


def _takes(part: Any, loaded: Any) -> bool:
    """Gives it what was loaded in its place, and returns whether it belongs there again."""
    if stateful := backends.stateful(part):
        is_state = isinstance(loaded, (dict, tuple)) or backends.of_array(loaded)
        if not is_state or backends.stateful(loaded):
            return False
        stateful.set(loaded)
        return True
    if type(loaded) not in (dict, list):
        return False
    if same(part, loaded):
        return True
    # A list serves wherever a config's list does, but a dict has no attributes.
    if type(loaded) is list or type(configs.plain(part)) is list:
        return False
    for derived in (False, True):
        refill_config(part, loaded, derived=derived, deep=True)
    return True


def refill_config(config: Any, values: Any, *, derived: bool, deep: bool = False) -> None:
    """Writes only what differs. Interpolations may follow by themselves, so they come last."""
    ours, theirs = entries(config) or {}, entries(values) or {}
    with configs.unlocked(config):
        for key in reversed([key for key in ours if key not in theirs]):
            del config[key]
        for key, item in theirs.items():
            if key not in ours:
                config.append(item) if isinstance(values, list) else config.__setitem__(key, item)
            elif same(ours[key], item) or (configs.is_derived(config, key) and not derived):
                continue
            elif deep and configs.is_config(type(ours[key])) and type(item) is dict:
                refill_config(ours[key], item, derived=derived, deep=True)
            else:
                config[key] = item
