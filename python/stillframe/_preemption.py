"""SIGTERM and SIGUSR1 ask every checkpointer that is stepping for a last snapshot."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

Watcher = Callable[[int], None]

_watchers: dict[Watcher, bool] = {}  # whether each has saved for the signal
_signal = 0
_ending: BaseException | None = None  # what would have ended the process at once


class _Handler:
    """Runs the handler that it replaced, and holds back that one's exit until all is saved."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _signal, _ending
        _signal = _signal or number
        for watcher in list(_watchers):
            watcher(number)
        try:
            if self.previous is signal.SIG_DFL:
                raise SystemExit(128 + number)
            if callable(self.previous):
                self.previous(number, frame)
        except BaseException as ending:
            _ending = _ending or ending
        if not _watchers:
            end_if_asked()


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def watch(watcher: Watcher) -> None:
    """At each step, since the program may have set a handler of its own meanwhile."""
    if watcher not in _watchers:
        _watchers[watcher] = False
        if _signal:
            watcher(_signal)
    for number in SIGNALS:
        previous = signal.getsignal(number)
        # None is a handler that C code set, which could not be called from here.
        wanted = not isinstance(previous, _Handler) and previous is not None
        if wanted and _may_set_handlers():
            signal.signal(number, _Handler(previous))


def forget(watcher: Watcher) -> None:
    if _watchers.pop(watcher, None) is not None and not _watchers and _may_set_handlers():
        _restore_handlers()


def _restore_handlers() -> None:
    for number in SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.previous)


def note_saved(watcher: Watcher, number: int) -> None:
    """Ends the process once all have saved, or if this one comes round again before the rest."""
    global _ending
    again, _watchers[watcher] = _watchers.get(watcher), True
    if again or all(_watchers.values()):
        _ending = _ending or SystemExit(128 + number)
        _end()


def is_asked() -> bool:
    return bool(_signal)


def die() -> None:
    """Of the signal that was held back, with no exit handler to wait for anything."""
    signal.signal(_signal, signal.SIG_DFL)
    signal.raise_signal(_signal)


def end_if_asked() -> None:
    """After a close: a signal that no step has answered now has its usual effect."""
    if not _watchers:
        _end()


def _end() -> None:
    global _signal, _ending
    ending, _signal, _ending = _ending, 0, None
    if ending:
        raise ending


def _in_child() -> None:
    global _signal, _ending
    _signal, _ending = 0, None
    _watchers.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_in_child)
