"""Compares how the script built a thing, how it builds it now, and what training made of it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from stillframe._arrays import backends
from stillframe._tree.decode import Stored
from stillframe._tree.matching import child, contents, with_contents

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "unset"})()
Keys = tuple[Any, ...]

_SCALARS = (type(None), bool, int, float, str)
_MAX_ITEMS = 64  # of a tensor that counts as a setting
_MAX_DEPTH = 12
# Settings in float32 tensors drift from the same arithmetic in Python's floats.
_UNMOVED = 1e-4


def settings(value: Any, peek: Callable[[Stored], Any] | None = None, depth: int = 0) -> Any:
    """A copy in plain values. What is no setting, such as an object, is left out."""
    if isinstance(value, Enum):
        return str(value)
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Stored):
        is_small = peek and value.span_bytes and math.prod(value.shape) <= _MAX_ITEMS
        return peek(value).tolist() if peek and is_small else ABSENT
    if backends.of_array(value) or all(hasattr(type(value), n) for n in ("dtype", "tolist")):
        is_small = math.prod(value.shape) <= _MAX_ITEMS and not getattr(value, "is_meta", False)
        return settings(value.tolist(), None, depth + 1) if is_small else ABSENT
    if depth > _MAX_DEPTH or isinstance(value, (str, bytes, bytearray, range)):
        return ABSENT
    if (held := contents(value)) is not None:
        value = held
    if isinstance(value, Mapping):
        items = {k: settings(v, peek, depth + 1) for k, v in value.items() if type(k) in _SCALARS}
        kept = {key: item for key, item in items.items() if item is not ABSENT}
        return Counter(kept) if isinstance(value, Counter) else kept
    if isinstance(value, Sequence):
        found = (settings(item, peek, depth + 1) for item in value)
        listed = [None if item is ABSENT else item for item in found]
        return tuple(listed) if isinstance(value, tuple) else listed
    return ABSENT


def same(a: Any, b: Any, tolerance: float = 0) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key], tolerance) for key in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(same(*pair, tolerance) for pair in zip(a, b, strict=True))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


class Change(NamedTuple):
    keys: Keys
    before: Any
    now: Any
    saved: Any

    @property
    def conflicts(self) -> bool:
        """Whether training has moved it too."""
        return not (same(self.saved, self.before, _UNMOVED) or same(self.saved, self.now))

    def path(self, above: str) -> str:
        return "/".join([above, *map(str, self.keys)])


def changes(before: Any, now: Any, saved: Any, keys: Keys = ()) -> list[Change]:
    """The smallest parts in which `now` differs from `before`. Training may have added items."""
    if same(before, now):
        return []
    trio = (before, now, saved)
    if all(type(each) is dict for each in trio):
        parts = [(key, *(each.get(key, ABSENT) for each in trio)) for key in before | now]
    elif all(type(each) is list for each in trio) and len(before) == len(now) <= len(saved):
        parts = list(zip(range(len(now)), *trio, strict=False))
    else:
        return [Change(keys, *trio)]
    return [found for key, b, n, s in parts for found in changes(b, n, s, (*keys, key))]


def edited(tree: Any, keys: Keys, value: Any) -> Any:
    """A copy of the tree with that value at those keys."""
    if not keys:
        return tree.new_tensor(value) if hasattr(type(tree), "new_tensor") else value
    if (held := contents(tree)) is not None:
        return with_contents(tree, edited(held, keys, value))
    copy = tree.copy()
    if value is ABSENT and len(keys) == 1:
        copy.pop(keys[0], None)
    else:
        copy[keys[0]] = edited(child(tree, keys[0]), keys[1:], value)
    return copy
