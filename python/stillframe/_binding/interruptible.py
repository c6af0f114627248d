"""Calls of the library that may block. Each runs on a thread of its own, so Ctrl-C gets through.

Calls about one `subject`, such as a location, go one after another. So a call that was left behind
at Ctrl-C ends before the next starts, and before its handle is closed.
"""

import _thread
import os
import time
from collections.abc import Callable, Hashable
from typing import Any

from stillframe._binding import native
from stillframe._binding.errors import report

# How long Ctrl-C lets a call go on, in case it is about to end.
GRACE_SECONDS = 0.25

_latest: dict[Hashable, "Call"] = {}


class Call:
    """`call` returns a status or None. It must hold on to whatever the library is given."""

    def __init__(self, subject: Hashable, call: Callable[[], int | None]) -> None:
        self.done = self._started = False
        self._subject = subject
        self._call: Any = call
        self._status, self._message = native.OK, b""
        self._exception: BaseException | None = None
        # Bare locks, since a signal handler may wait while the code that it interrupts does.
        self._claim, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._running.acquire()
        self._before: Call | None = None

    def _start(self) -> None:
        """Whoever waits calls it, so that a signal handler which cuts in here does not hang."""
        if self._started or self._claim.locked():
            return
        if _latest.get(self._subject) is not self:
            self._before = _latest.get(self._subject)
            _latest[self._subject] = self
        try:
            _thread.start_new_thread(self._work, ())
        except RuntimeError:  # Python is shutting down, or has no thread to give
            self._work()
        self._started = True

    def _work(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            while self._before and not self._before._ends_within(native.WAIT_SLICE_MS / 1000):
                pass
            self._status = self._call() or native.OK
            self._message = native.lib.sf_error_message()
        except BaseException as exception:
            self._exception = exception
        finally:
            self._call = self._before = None
            if _latest.get(self._subject) is self:
                _latest.pop(self._subject, None)
            self.done = True
            self._running.release()

    def _ends_within(self, seconds: float) -> bool:
        self._start()
        if not self.done and self._running.acquire(timeout=seconds):
            self._running.release()
        return self.done

    def wait(self, seconds: float = float("inf")) -> bool:
        """Logs what the library has to say meanwhile. Returns whether the call has ended."""
        deadline = time.monotonic() + seconds
        while not self._ends_within(min(seconds, native.WAIT_SLICE_MS / 1000)):
            native.relay_messages()
            if time.monotonic() >= deadline:
                return False
        return True

    def outcome(self) -> tuple[int, bytes]:
        """Its status, and the message of its failure."""
        self.wait()
        if self._exception:
            raise self._exception
        return self._status, self._message

    def check(self) -> None:
        native.check(*self.outcome())


def is_busy(subject: Hashable) -> bool:
    return subject in _latest


def await_latest(subject: Hashable) -> None:
    if running := _latest.get(subject):
        running.wait()


def run(subject: Hashable, call: Callable[[], int], *, has_rounds: bool = False) -> None:
    """Raises its failure. After Ctrl-C it goes on unheeded.

    The ranks' rounds stay on the caller's thread, where Ctrl-C reaches them, but not the store.
    """
    await_latest(subject)
    if has_rounds:
        native.check(call())
    else:
        Call(subject, call).check()


def close(subject: Hashable, call: Callable[[], int | None], *, patient: bool) -> None:
    """Runs `call` whatever happens. Unless `patient`, it may be left to end in the background."""
    running = Call(subject, call)
    if patient:
        running.check()
    elif running.wait(GRACE_SECONDS):
        # Raising would take the place of the KeyboardInterrupt.
        status, message = running.outcome()
        if status not in (native.OK, native.CANCELLED):
            report(native.text(message))


def take(
    subject: Hashable,
    handle: Any,
    call: Callable[[], int],
    on_cancel: Callable[[], None] = lambda: None,
) -> None:
    """Runs a call that copies tensors. They are no longer read once this returns or raises."""
    await_latest(subject)
    running = Call(subject, call)
    try:
        running.check()
    except KeyboardInterrupt:
        _cancel(running, handle, on_cancel)
        raise
    except BaseException:
        # Such as the exit of a SIGTERM handler, which wants this snapshot.
        try:
            running.wait()
        finally:
            _cancel(running, handle, on_cancel)
        raise


def _cancel(running: Call, handle: Any, on_cancel: Callable[[], None]) -> None:
    ended = False
    try:
        ended = running.wait(GRACE_SECONDS)
    finally:
        # Again and again, since the copy may not have begun; it then ends at once.
        while not ended:
            try:
                on_cancel()
                ended = running.done
                native.lib.sf_cancel(handle)
                running.wait(0.005)
            except KeyboardInterrupt:
                ended = False


os.register_at_fork(after_in_child=_latest.clear)
