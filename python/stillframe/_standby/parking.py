"""How a standby waits, and how it takes over the signals, descriptors and name of a new process."""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .orders import Orders

_signal: Any = sys.modules["_signal"]
_FROM_TERMINAL = 0x80  # SI_KERNEL
_ARGUMENTS_FIELD = 45  # of those that follow the name in /proc/PID/stat


def _write(path: str, data: bytes, offset: int = 0) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY)
        try:
            if offset:
                os.lseek(descriptor, offset, os.SEEK_SET)
            os.write(descriptor, data)
        finally:
            os.close(descriptor)
    except OSError:
        pass


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


class Title:
    """What `ps` shows. Under the job's own, `pkill -f train.py` would end the standby too."""

    def __init__(self) -> None:
        self._name, self._arguments = (
            _read("/proc/self/comm").rstrip(b"\n"),
            _read("/proc/self/cmdline"),
        )
        self._address = int(_read("/proc/self/stat").rpartition(b")")[2].split()[_ARGUMENTS_FIELD])

    def set(self, name: bytes) -> None:
        size = len(self._arguments)
        self._show(name, name[: size - 1].ljust(size, b"\0"))

    def restore(self) -> None:
        self._show(self._name, self._arguments)

    def _show(self, name: bytes, arguments: bytes) -> None:
        _write("/proc/self/comm", name)
        if self._address:
            _write("/proc/self/mem", arguments, self._address)


def await_wake(orders: Orders) -> None:
    """A worker is given its environment and its log files. The command already has its own."""
    with open(orders.wake, "rb") as pipe:
        try:
            message = marshal.load(pipe)
        except EOFError:
            os._exit(0)
    orders.wake = 0
    if message:
        orders.environment, logs = message
        for descriptor, log in enumerate(logs, 1):
            if log:
                os.dup2(opened := os.open(log, os.O_WRONLY), descriptor)
                os.close(opened)


def release_signals(orders: Orders) -> None:
    """Those that came while it was parked were meant for the try before."""
    held = [number for number in range(1, 32) if orders.held >> number & 1]
    meant = []
    while found := _signal.sigtimedwait(held, 0):
        # After one of these two has signalled the try before, there is no other.
        if found.si_code == _FROM_TERMINAL or found.si_pid == orders.parent:
            meant.append(found.si_signo)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, held)
    for number in meant:
        if _signal.getsignal(number) is _signal.default_int_handler:
            # Python could not start at all after a KeyboardInterrupt here, and would say so.
            _signal.signal(number, _signal.SIG_DFL)
        os.kill(orders.pid, number)
