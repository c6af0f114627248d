"""What a step notes in place of values that it does not copy."""

import copy
from itertools import islice
from typing import Any

from stillframe._tree.classes import ATOMS

PLAIN = ATOMS | {range, frozenset}
_ITEMS_AT_EACH_END = 4


class Later:
    """Stands for an array that is looked up at the end. A reference would keep its memory."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays, self._index = arrays, len(arrays)

    def state_dict(self) -> Any:
        return self._arrays[self._index]

    def load_state_dict(self, state: Any) -> None:
        """The encoder takes an object for its state only if it has both methods."""


def _ends(container: Any) -> list[Any]:
    items = container.items() if isinstance(container, dict) else container
    ends = [*islice(items, _ITEMS_AT_EACH_END), *islice(reversed(items), _ITEMS_AT_EACH_END)]
    if isinstance(container, dict):
        return [(key, _mark(value)) for key, value in ends]
    return list(map(_mark, ends))


def _mark(item: Any) -> Any:
    return item if type(item) in PLAIN else id(item)


class Start:
    """Stands for the items that a long container has now. It is most likely a history, which grows.

    One that holds arrays comes with the way to look it up later.
    """

    def __init__(self, container: Any, later: Later | None) -> None:
        self._find = later.state_dict if later else lambda: container
        self._kind, self._length, self._ends = type(container), len(container), _ends(container)

    def _cut(self) -> Any:
        """None if its ends show that it has done more than grow."""
        now = self._find()
        if type(now) is not self._kind:
            return None
        if type(now) is tuple:
            now = now[: self._length]
        now = copy.copy(now)
        while len(now) > self._length:
            now.popitem() if isinstance(now, dict) else now.pop()
        return now if len(now) == self._length and _ends(now) == self._ends else None

    def is_intact(self) -> bool:
        return self._cut() is not None

    def container(self) -> Any:
        """As it was, if it is intact, and otherwise as it is."""
        return self._cut() or self._find()
