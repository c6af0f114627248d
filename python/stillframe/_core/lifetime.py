"""The process's open checkpointers, one for each location, and how the process ends."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable

from stillframe._binding.errors import report
from stillframe._core import preemption

# Each is told whether the process is ending.
Closer = Callable[[bool], None]

_closers: dict[bytes, Closer] = {}
_writing: set[bytes] = set()


class Failures:
    """Finds exceptions from after it was made. A job may well run inside an `except` block."""

    def __init__(self) -> None:
        self._earlier = [sys.exc_info()[1], getattr(sys, "last_value", None)]

    def _if_new(self, failure: BaseException | None) -> BaseException | None:
        return None if any(failure is earlier for earlier in self._earlier) else failure

    def under_way(self) -> BaseException | None:
        """The one that is being handled, as in a `finally` block."""
        return self._if_new(sys.exc_info()[1])

    def latest(self) -> BaseException | None:
        """That, or one that has ended the script. At a prompt or in a notebook, none does."""
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        return self.under_way() or self._if_new(uncaught)

    def forget(self) -> None:
        """An exception keeps all that its frames refer to."""
        self._earlier = []


def is_orderly(ending: BaseException) -> bool:
    if isinstance(ending, SystemExit):
        return not ending.code
    return isinstance(ending, (GeneratorExit, StopIteration))


def is_own_fault(ending: BaseException | None) -> bool:
    """Unlike an ending that a signal has asked for, which the other ranks share."""
    if isinstance(ending, SystemExit):
        return not (preemption.is_asked() or (isinstance(ending.code, int) and ending.code > 128))
    return isinstance(ending, Exception)


def close_previous(location: bytes) -> None:
    if close := _closers.get(location):
        close(False)


def note_step() -> None:
    """Under `stillframe run`, the imports up to the first step are those that a standby makes."""
    if finish_record := getattr(sys.modules.get("_stillframe_standby"), "note_step", None):
        finish_record()


def note_writing(location: bytes) -> None:
    _writing.add(location)


def is_being_written(location: bytes) -> bool:
    return location in _writing and location in _closers


def remember(location: bytes, close: Closer) -> None:
    _closers[location] = close
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        # A forked worker ends without running atexit.
        sys.modules["multiprocessing.util"].Finalize(None, _flush_worker, exitpriority=100)


def forget(location: bytes) -> None:
    _closers.pop(location, None)
    _writing.discard(location)


def _close_all() -> bool:
    durable = True
    for close in list(_closers.values()):
        try:
            close(True)
        except BaseException as error:
            report(str(error) or "interrupted while saving")
            durable = False
    return durable


def _flush_worker() -> None:
    if not _close_all():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


@atexit.register
def _flush() -> None:
    if status := preemption.status_at_exit() if _close_all() else 1:
        # Python gives no way to change the status by now. This has C's exit() call _exit(), after
        # the other exit handlers have run and Python has flushed its files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)


os.register_at_fork(after_in_child=_closers.clear)
