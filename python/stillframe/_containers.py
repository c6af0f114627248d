"""Restores the user's own containers in place, and hands on the tensors and objects in them."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _frameworks
from ._decode import rebuild
from ._matching import child, children, describe, memory_of, why_not
from ._reader import Reading

if TYPE_CHECKING:
    from ._restore import Restore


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
        if _frameworks.of_array(live):
            placeholder = memory_of(live) and 0 in live.shape and why_not(live, saved)
            return (
                self._restore.anew(live, saved, path)
                if placeholder
                else self._restore.fill(live, saved, path)
            )
        if stateful := _frameworks.stateful(live):
            self._restore.plan_object(live, stateful, saved, path)
            return live
        if self._is_taken(live, saved):
            return self._reading.new(saved)
        if isinstance(live, dict) and isinstance(saved, dict):
            lacking = [key for key in live if key not in saved]
        elif type(live) is type(saved) and isinstance(live, (list, tuple, deque)):
            lacking = list(range(len(saved), len(live)))
        elif type(live) is type(saved) and isinstance(live, (set, bytearray)):
            self._restore.afterwards(path, lambda: _refill(live, saved))
            return live
        else:
            if _holds_live_parts(live):
                self._restore.differs(
                    path, f"is {describe(live)} here, and {describe(saved)} in the snapshot"
                )
                return live
            return self._reading.new(saved)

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
        if isinstance(live, tuple):
            same = len(merged) == len(live) and all(
                a is b for a, b in zip(merged, live, strict=True)
            )
            return live if same else merged
        for key in kept:
            self._kept.add(id(live[key]))
            if isinstance(live, dict):
                merged[key] = live[key]
            else:
                merged.append(live[key])
        self._restore.afterwards(path, lambda: _refill(live, merged, self._finish_new))
        return live

    def _is_taken(self, live: Any, saved: Any) -> bool:
        """One plain container may stand in two places that have since come apart."""
        first = self._refilled_from.setdefault(id(live), saved)
        changeable = isinstance(live, (dict, list, deque, set, bytearray))
        return changeable and first is not saved and first != saved and not _holds_live_parts(live)

    def _finish_new(self, item: Any) -> Any:
        """Live containers keep their identity, and finish their own items."""
        if id(item) in self._kept:
            return item
        if type(item) is tuple:
            return tuple(map(self._finish_new, item))
        return self._reading.finished(item)


def _holds_live_parts(live: Any) -> bool:
    """Whether dropping this would drop a tensor or an object, which the program may still use."""
    return bool(_frameworks.of_array(live) or _frameworks.stateful(live)) or any(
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
