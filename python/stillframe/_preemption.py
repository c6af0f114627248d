"""SIGTERM and SIGUSR1 ask every checkpointer that is stepping for a last snapshot."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._errors import warn

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

Watcher = Callable[[int], None]

_LOADERS = ("torch.utils.data.", "torchdata.")

_expected: set[Watcher] = set()  # open, and perhaps not stepping yet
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


def expect(watcher: Watcher) -> None:
    _expected.add(watcher)


def watch(watcher: Watcher) -> None:
    """At each step, since the program may have set a handler of its own meanwhile."""
    if watcher not in _watchers:
        _watchers[watcher] = False
        if not _may_set_handlers():
            warn("step() runs outside the main thread, so SIGTERM and SIGUSR1 will save nothing")
        if _signal:
            watcher(_signal)
    for number in SIGNALS:
        previous = signal.getsignal(number)
        # None is a handler that C code set, which could not be called from here.
        wanted = not isinstance(previous, _Handler) and previous is not None
        if wanted and _may_set_handlers():
            signal.signal(number, _Handler(previous))


def forget(watcher: Watcher) -> None:
    _expected.discard(watcher)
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


def status_at_exit() -> int:
    """That of a signal which was held back and never answered, or 0."""
    return 128 + _signal if _signal and _ending else 0


def _forked_by_loader() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_LOADERS):
        frame = frame.f_back
    return bool(frame)


def _heed_parent_alone(parent: int) -> None:
    """Schedulers signal a loader's workers too, and the last step still needs their batches."""

    def wait() -> None:
        while (found := signal.sigwaitinfo(SIGNALS)).si_pid != parent:
            pass
        os._exit(0 if found.si_signo == signal.SIGTERM else 128 + found.si_signo)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=wait, daemon=True).start()


def _in_child() -> None:
    global _signal, _ending
    _signal, _ending = 0, None
    if _expected and _forked_by_loader():
        _heed_parent_alone(os.getppid())
    _expected.clear()
    _watchers.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_in_child)
