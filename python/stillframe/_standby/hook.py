"""Sees each import of a module that is not loaded yet, without showing in a traceback."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    # Takes the name, and the frame that imports it. If it returns a function, the imports within
    # this one go unseen, and that function is called at its end.
    Listener = Callable[[str, FrameType | None], Callable[[], None] | None]

# A finder on sys.meta_path could not tell an import from a probe, nor see where it ends.
machinery: Any = sys.modules["_frozen_importlib"]
_own = getattr(machinery, "_find_and_load", None)
_listener: Listener | None = None

# Called after each import that was seen.
observers: list[Callable[[], None]] = []


def is_possible() -> bool:
    return _own is not None


def _find_and_load(name: str, import_: Any) -> Any:
    assert _own
    after = _listener(name, sys._getframe().f_back) if _listener else None
    try:
        if after:
            machinery._find_and_load = _own
        return _own(name, import_)
    finally:
        if after:
            listen(_listener)
            after()
        for observer in observers:
            observer()


# Tracebacks and warnings pass over the frames of this file name.
_find_and_load.__code__ = _find_and_load.__code__.replace(
    co_filename="<frozen importlib._bootstrap>"
)


def listen(listener: Listener | None) -> None:
    global _listener
    _listener = listener
    machinery._find_and_load = _find_and_load if listener else _own
