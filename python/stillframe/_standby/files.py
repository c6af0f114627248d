"""Tells installed modules from the user's own, and whether the files of either have changed."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_ROOTS = (os.path.dirname(os.__file__) + "/", _PACKAGE + "/")


def is_installed(path: str) -> bool:
    """An editable installation is the user's own code."""
    path += "/"
    return (
        "/site-packages/" in path
        or "/dist-packages/" in path
        or path.startswith(_ROOTS)
        or os.path.realpath(path).startswith(_ROOTS)
    )


def namespace_of(module: object) -> dict[str, Any]:
    """Any ordinary look at a lazy module would load it."""
    try:
        found = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def file_of(module: object) -> str | None:
    file = namespace_of(module).get("__file__")
    return os.path.abspath(file) if type(file) is str else None


def is_installed_package(name: str) -> bool:
    """Of a top-level name, loaded or not."""
    if name in sys.modules:
        spec = namespace_of(sys.modules[name]).get("__spec__")
        if file := file_of(sys.modules[name]):
            return is_installed(file)
    else:
        spec = sys.modules["_frozen_importlib"]._find_spec(name, None)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return all(map(is_installed, places))


def stamp(path: str) -> tuple[int, ...] | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_mtime_ns, facts.st_size, facts.st_ino


def listing(folder: str, packages: Iterable[str]) -> list[str]:
    """What an import could find there. Of the user's folders, only what could hide `packages`."""
    try:
        names = set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return []
    if is_installed(folder):
        return sorted(names)
    wanted = set(packages)
    return sorted(
        name
        for name in names
        if name.partition(".")[0] in wanted
        and (
            name.endswith((".py", ".pyc", ".so")) or os.path.exists(f"{folder}/{name}/__init__.py")
        )
    )


def what_has_changed(record: dict[str, Any]) -> str | None:
    for path, found in record["stamps"].items():
        if stamp(path) != found:
            return f"{path} has changed"
    for folder, found in record["listings"].items():
        if differing := set(listing(folder, record["packages"])) ^ set(found):
            return f"{os.path.join(folder, min(differing))} has come or gone"
    return None
