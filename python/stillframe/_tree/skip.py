"""The paths that a restore is told to leave as they are."""

import re
from typing import Any

from stillframe._binding import suggestions
from stillframe._binding.errors import UsageError
from stillframe._tree.decode import rebuild
from stillframe._tree.matching import child, entries


def _keys(value: Any) -> Any:
    return (entries(value) or {}).keys()


def _has(tree: Any, path: str) -> bool:
    return any(
        str(key) == path
        or (path.startswith(f"{key}/") and _has(child(tree, key), path[len(str(key)) + 1 :]))
        for key in _keys(tree)
    )


class Skip:
    def __init__(self, names: list[str]) -> None:
        self._is_used = dict.fromkeys(names, False)
        self._offered: list[str] = []

    def _names_over(self, path: str) -> list[str]:
        """A name covers what is under it: "model/head" covers "model/head.weight"."""
        ends = (found.start() for found in re.finditer(r"[./]|\Z", path)) if self._is_used else ()
        return [path[:end] for end in ends if path[:end] in self._is_used]

    def covers(self, path: str) -> bool:
        return bool(self._is_used) and bool(self._names_over(path))

    def take(self, path: str) -> bool:
        """The same, for a path that is in the state or the snapshot."""
        if self._is_used:
            self._offered.append(path)
        names = self._names_over(path)
        self._is_used.update(dict.fromkeys(names, True))
        return bool(names)

    def reaches_into(self, path: str) -> bool:
        return any(name.startswith(f"{path}/") for name in self._is_used)

    def spliced(self, live: Any, saved: Any, path: str) -> Any:
        """An object's saved state, with the live one's values wherever a path is skipped."""
        if not self.reaches_into(path):
            return saved

        def choose(key: Any, item: Any) -> Any:
            ours, where = child(live, key), f"{path}/{key}"
            if not self.take(where):
                return self.spliced(ours, item, where)
            return ours if key in _keys(live) else item

        result = rebuild(saved, choose)
        if isinstance(result, dict):
            for key in [*_keys(live), *saved]:
                if self.take(f"{path}/{key}"):
                    if key in _keys(live):
                        result[key] = live[key]
                    else:
                        result.pop(key, None)
        return result

    def check(self, saved: Any, snapshot: str) -> None:
        for name, is_used in self._is_used.items():
            if not is_used and not _has(saved, name):
                cut = (".".join(p.split(".")[: name.count(".") + 1]) for p in self._offered)
                raise UsageError(
                    f"skip names {name!r}, which is in neither the state nor {snapshot}"
                    f"{suggestions.hint(name, dict.fromkeys(cut))}. "
                    "Name an entry of the state, or a path within one"
                )
