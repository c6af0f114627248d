"""Restores the user's own containers in place, and hands on the tensors and objects in them."""

from collections import deque
from collections.abc import Callable, MutableSequence
from operator import is_
from typing import TYPE_CHECKING, Any

from stillframe._arrays import backends
from stillframe._core.reader import Reading
from stillframe._tree import attributes, classes, configs
from stillframe._tree.decode import Unknown, rebuild
from stillframe._tree.matching import (
    child,
    children,
    is_immutable,
    memory_of,
    same,
    why_not,
)

if TYPE_CHECKING:
    from stillframe._core.restore import Restore


class Containers:
    def __init__(self, restore: "Restore", reading: Reading) -> None:
        self._restore, self._reading = restore, reading
        self._kept: set[int] = set()
        self._refilled_from: dict[int, Any] = {}

    def merge(self, live: Any, saved: Any, path: str) -> Any:
        """What should stand where `live` does: itself, wherever it can be changed in place."""
        self._kept.add(id(live))
        if self._restore.skips(path, live):
            return live
        if backends.of_array(live):
            placeholder = memory_of(live) and 0 in live.shape and why_not(live, saved)
            return (
                self._restore.anew(live, saved, path)
                if placeholder
                else self._restore.fill(live, saved, path)
            )
        if stateful := backends.stateful(live):
            self._restore.plan_object(live, stateful, saved, path)
            if parts := list(attributes.find(live)):
                self._restore.finally_do(path, lambda: attributes.put_back(live, parts))
            return live
        saved = self._restore.as_script_says(saved, path)
        if self._is_taken(live, saved):
            return self._reading.new(saved)
        if (fields := _fields_for(live, saved)) is not None:
            return self._merge_record(live, fields, path)
        if configs.is_config(type(live)):
            items = configs.plain(live)
            if isinstance(saved, type(items)):
                return self._merge_config(live, items, saved, path)
        if type(live) is type(saved) and isinstance(live, (set, bytearray)):
            self._restore.afterwards(path, lambda: _refill(live, saved))
            return live
        are_dicts = isinstance(live, dict) and isinstance(saved, dict)
        if not are_dicts and not (type(live) is type(saved) and type(live) in (list, tuple, deque)):
            if _holds_live_parts(live):
                self._restore.differs_in_kind(path, live, saved)
                return live
            return self._reading.new(saved)
        merged = self._merge_items(live, saved, path)
        if isinstance(live, tuple):
            return live if len(merged) == len(live) and all(map(is_, merged, live)) else merged
        self._restore.afterwards(path, lambda: _refill(live, merged, self._finish_new))
        return live

    def _merge_items(self, live: Any, saved: Any, path: str) -> Any:
        """A new container, of the items that the live one should have."""
        if isinstance(live, dict):
            lacking = [key for key in live if key not in saved]
        else:
            lacking = list(range(len(saved), len(live)))
        kept = [key for key in lacking if self._restore.skips(f"{path}/{key}", live[key])]
        for key in lacking:
            if key not in kept and _holds_live_parts(live[key]):
                self._restore.differs(f"{path}/{key}", "is not in the snapshot")
        if isinstance(live, dict):
            saved = saved.copy()
            for key in [key for key in saved if key not in live]:
                if self._restore.skips(f"{path}/{key}"):
                    del saved[key]
        merged = rebuild(
            saved, lambda key, item: self.merge(child(live, key), item, f"{path}/{key}")
        )
        for key in () if isinstance(live, tuple) else kept:
            self._kept.add(id(live[key]))
            if isinstance(live, dict):
                merged[key] = live[key]
            else:
                merged.append(live[key])
        return merged

    def _merge_record(self, live: Any, saved: dict[str, Any], path: str) -> Any:
        kind, fields = type(live), classes.fields_of(live)
        # A field that the script has added since keeps the value that the script gave it.
        added = {name: fields[name] for name in classes.declared(kind) if name in fields}
        self._kept.update(map(id, added.values()))
        merged = added | self._merge_items(fields, saved, path)
        if not is_immutable(live):
            self._restore.afterwards(
                path, lambda: classes.set_fields(live, self._finish_items(merged))
            )
            return live
        unchanged = merged.keys() == fields.keys() and all(merged[n] is fields[n] for n in fields)
        return live if unchanged else classes.make(kind, merged)

    def _merge_config(self, live: Any, items: Any, saved: Any, path: str) -> Any:
        """It keeps its class, its flags, and those interpolations that give the saved value."""
        merged = self._merge_items(items, saved, path)
        if not configs.is_writable(live):
            if not same(items, merged):
                if isinstance(items, list) and not isinstance(live, MutableSequence):
                    return tuple(merged)
                self._restore.differs(
                    path,
                    f"has other values in the snapshot, and is a read-only {type(live).__name__}",
                )
            return live

        def refill(derived: bool) -> None:
            attributes.refill_config(live, self._finish_items(merged), derived=derived)

        self._restore.afterwards(path, lambda: refill(False))
        self._restore.finally_do(path, lambda: refill(True))
        return live

    def _is_taken(self, live: Any, saved: Any) -> bool:
        """One plain container may stand in two places that have since come apart."""
        first = self._refilled_from.setdefault(id(live), saved)
        changeable = isinstance(live, (dict, list, deque, set, bytearray))
        changeable = changeable or classes.is_mutable_record(type(live))
        return changeable and not same(first, saved) and not _holds_live_parts(live)

    def _finish_items(self, container: Any) -> Any:
        return rebuild(container, lambda _, item: self._finish_new(item))

    def _finish_new(self, item: Any) -> Any:
        """Live containers keep their identity, and finish their own items."""
        if id(item) in self._kept:
            return item
        return self._finish_items(item) if is_immutable(item) else self._reading.finished(item)


def _fields_for(live: Any, saved: Any) -> dict[str, Any] | None:
    """The saved record's fields, if the live value is of its class."""
    kind = type(live)
    if not classes.is_record(kind):
        return None
    if isinstance(saved, Unknown):
        name, fields = saved.kind, saved.fields
    elif classes.is_record(type(saved)):
        name, fields = classes.name_of(type(saved)), classes.fields_of(saved)
    else:
        return None
    fits = name == classes.name_of(kind) and classes.has_room_for(kind, fields or {})
    return fields if fits else None


def _holds_live_parts(live: Any) -> bool:
    """Whether dropping this would drop a tensor or an object, which the program may still use."""
    return bool(backends.of_array(live) or backends.stateful(live)) or any(
        map(_holds_live_parts, children(live))
    )


def _refill(live: Any, values: Any, finish: Callable[[Any], Any] = lambda item: item) -> None:
    live.clear()
    if isinstance(live, dict):
        for key, item in values.items():
            live[key] = finish(item)
    elif isinstance(live, set):
        live.update(values)
    else:
        live.extend(map(finish, values))
