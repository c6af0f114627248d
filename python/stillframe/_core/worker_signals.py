"""Keeps a data loader's workers alive through a signal that is sent to every process of the job.

The step at which the job saves still needs their batches. A worker may be started long before the
Checkpointer is made, so this holds from the import on. It ends with its parent, as it always does.
"""

import functools
import os
import signal
import sys
import threading
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from stillframe._core import preemption
from stillframe._core.preemption import SIGNALS

_LOADERS = ("torch.utils.data.", "torchdata.")


def _is_called_by_loader() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_LOADERS):
        frame = frame.f_back
    return bool(frame)


def _heed_parent_alone(parent: int) -> None:
    """The parent ends a worker that does not answer with SIGTERM."""

    def wait() -> None:
        while (found := signal.sigwaitinfo(SIGNALS)).si_pid != parent:
            pass
        os._exit(0 if found.si_signo == signal.SIGTERM else 128 + found.si_signo)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=wait, daemon=True).start()


class _Prologue:
    """A call that a new process makes as it unpickles itself."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> Any:
        return self._call[0], self._call[1:]


def _start_method(process: Any) -> Any:
    method = getattr(process, "_start_method", "fork")
    return method or sys.modules["multiprocessing"].get_start_method()


_own_start = BaseProcess.start


@functools.wraps(_own_start)
def _start(process: Any) -> None:
    """A new process inherits blocked signals, and so does the fork server, which must live too."""
    method, is_worker = _start_method(process), _is_called_by_loader()
    if method != "forkserver" and not (method == "spawn" and is_worker):
        return _own_start(process)
    from multiprocessing import resource_tracker

    # Starting it unblocks signals.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        process._stillframe_prologue = (
            _Prologue(_heed_parent_alone, os.getpid())
            if is_worker
            else _Prologue(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        )
        return _own_start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_forking = threading.local()


def _before_fork() -> None:
    """Python forgets a signal that reaches a child before it has set its handlers back."""
    _forking.is_worker = _is_called_by_loader()
    if _forking.is_worker or preemption.is_watching():
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    if _forking.is_worker:
        vars(_forking).pop("mask", None)
        _heed_parent_alone(os.getppid())
    _unblock()


def shield() -> None:
    BaseProcess.start = _start  # type: ignore[method-assign, assignment]
    os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
