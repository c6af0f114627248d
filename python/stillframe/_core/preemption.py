"""SIGTERM, SIGUSR1 and Ctrl-C ask every checkpointer that is stepping for a last snapshot."""

import _thread
import importlib
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from stillframe._binding.errors import warn
from stillframe._core.step_timer import StepTimer

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_LOOK_SECONDS = 0.05
# `stillframe run` passes on a signal that was sent to it, which may have reached the job as well.
_ECHO_SECONDS = 0.25

# Takes the signal, or 0 when it is withdrawn.
Watcher = Callable[[int], None]

_watchers: dict[Watcher, bool] = {}  # whether each has saved for the signal
_paces: dict[Watcher, StepTimer] = {}
_rescues: dict[Watcher, Callable[[], None]] = {}
_signal = 0
_signalled_at = 0.0
_is_overdue = False  # the next signal is this module's own, to say so on the main thread
_ending: BaseException | None = None  # what would have ended the process at once


class _Handler:
    """Runs the handler that it replaced, and holds back that one's exit until all is saved."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _ending
        if number == signal.SIGINT:
            return self._interrupt(frame)
        if _is_overdue:
            return _rescue()
        withdraw_interrupt()
        _ask(number)
        try:
            if self.previous is signal.SIG_DFL:
                raise SystemExit(128 + number)
            if callable(self.previous):
                self.previous(number, frame)
        except BaseException as ending:
            _ending = _ending or ending
        if not _watchers:
            end_if_asked()

    def _interrupt(self, frame: FrameType | None) -> None:
        """A handler that returns, as one that sets a flag does, is left to end the loop itself."""
        global _ending
        is_recent = _signal == signal.SIGINT and time.monotonic() - _signalled_at < _ECHO_SECONDS
        if is_recent and "STILLFRAME_RUN" in os.environ:
            return
        try:
            self.previous(signal.SIGINT, frame)
        except BaseException as ending:
            if _signal or _no_step_is_near(time.monotonic()):
                withdraw_interrupt()
                raise
            _ending = ending
            _ask(signal.SIGINT)


def _ask(number: int) -> None:
    global _signal, _signalled_at
    if not _signal:
        _signal, _signalled_at = number, time.monotonic()
        # A bare thread, since the code that was interrupted may hold a lock of threading's.
        with suppress(RuntimeError):
            _thread.start_new_thread(_await_step, (number, _signalled_at))
    _tell_watchers(number)


def _tell_watchers(number: int) -> None:
    for watcher in list(_watchers):
        watcher(number)


def _no_step_is_near(signalled_at: float) -> bool:
    """A call that began after the signal is the one that saves, and takes as long as that does."""
    paces = list(_paces.values())
    return all(timer.entered_at < signalled_at and timer.is_overdue() for timer in paces)


def _await_step(number: int, signalled_at: float) -> None:
    """Repeats the signal if no step comes. Ctrl-C then raises, and any other has a rescue."""
    global _is_overdue
    if number == signal.SIGINT:
        warn("Ctrl-C: saving at the next step. Press it again to stop at once")
    time.sleep(_ECHO_SECONDS)
    while (_signal, _signalled_at) == (number, signalled_at) and _watchers:
        if _no_step_is_near(signalled_at) and isinstance(signal.getsignal(number), _Handler):
            _is_overdue = number != signal.SIGINT
            signal.pthread_kill(threading.main_thread().ident or 0, number)
            return
        time.sleep(_LOOK_SECONDS)


def _rescue() -> None:
    """The scheduler's kill may come before the next step, as in a long evaluation."""
    global _is_overdue
    _is_overdue = False
    for rescue in list(_rescues.values()):
        rescue()


def withdraw_interrupt() -> None:
    """A program may catch KeyboardInterrupt and train on, as a notebook does."""
    global _signal, _ending
    if _signal == signal.SIGINT:
        _signal, _ending = 0, None
        _watchers.update(dict.fromkeys(_watchers, False))
        _tell_watchers(0)


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_watching() -> bool:
    return bool(_watchers)


# signal.getsignal() adds a search of an enum, which raises and catches an error for each handler.
_raw_handler = importlib.import_module("_signal").getsignal


def watch(watcher: Watcher, timer: StepTimer, rescue: Callable[[], None]) -> None:
    """At each step, since the program may have set a handler of its own meanwhile."""
    if watcher not in _watchers:
        _watchers[watcher], _paces[watcher], _rescues[watcher] = False, timer, rescue
        if not _may_set_handlers():
            warn("step() runs outside the main thread, so SIGTERM and SIGUSR1 will save nothing")
        if _signal:
            watcher(_signal)
    for number in SIGNALS:
        if type(_raw_handler(number)) is _Handler:
            continue
        previous = signal.getsignal(number)
        # None is a handler that C code set, which could not be called from here.
        may_wrap = callable(previous) if number == signal.SIGINT else previous is not None
        if may_wrap and _may_set_handlers():
            signal.signal(number, _Handler(previous))


def forget(watcher: Watcher) -> None:
    _rescues.pop(watcher, None)
    _paces.pop(watcher, None)
    if _watchers.pop(watcher, None) is not None and not _watchers and _may_set_handlers():
        _restore_handlers()


def _restore_handlers() -> None:
    for number in SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.previous)


def note_saved(watcher: Watcher, number: int) -> None:
    """Ends the process once all have saved, or if this one comes round again before the rest."""
    global _signal, _ending
    again, _watchers[watcher] = _watchers.get(watcher), True
    if again or all(_watchers.values()):
        # The signal may have come to another rank alone.
        usual = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        _signal, _ending = _signal or number, _ending or usual
        _end()


def is_asked() -> bool:
    return _signal not in (0, signal.SIGINT)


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
    ending = _ending
    withdraw_interrupt()
    _signal, _ending = 0, None
    if ending:
        raise ending


def status_at_exit() -> int:
    """That of a signal which was held back and never answered, or 0."""
    return 128 + _signal if _signal and _ending else 0


def _in_child() -> None:
    global _signal, _ending
    _signal, _ending = 0, None
    _watchers.clear()
    _paces.clear()
    _rescues.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_in_child)
