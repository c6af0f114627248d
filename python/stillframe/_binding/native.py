"""The library's types, constants, errors and log. With ctypes, one wheel serves every Python."""

import ctypes
import os
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stillframe._binding import errors
from stillframe._binding.header import CONSTANTS, TYPES
from stillframe._binding.header import lib as lib


def _constants(prefix: str, names: str) -> list[int]:
    return [CONSTANTS[prefix + name] for name in names.split()]


OK, INVALID, IO, PENDING, CANCELLED, HOST = _constants("", "OK INVALID IO PENDING CANCELLED HOST")
START_RESUME, START_FRESH = _constants("START_", "RESUME FRESH")
START_APPEND, START_EXTEND = _constants("START_", "APPEND EXTEND")
UNTIL_DURABLE, UNTIL_PRUNED = _constants("UNTIL_", "DURABLE PRUNED")
FOR_STEP, FOR_SAVE, FOR_END, FOR_LEAVING = _constants("FOR_", "STEP SAVE END LEAVING")
COMPRESS_OFF, COMPRESS_ON, COMPRESS_AUTO = _constants("COMPRESS_", "OFF ON AUTO")
AUTO = 2**64 - 1

# Waits are cut this short so that Ctrl-C gets through.
WAIT_SLICE_MS = 100

Tensor: Any = TYPES["sf_tensor"]
Streams: Any = TYPES["sf_streams"]
State: Any = TYPES["sf_state"]
Team: Any = TYPES["sf_team"]
TreePlace: Any = TYPES["sf_tree_place"]
Options: Any = TYPES["sf_options"]
Selector: Any = TYPES["sf_selector"]
Stats: Any = TYPES["sf_stats"]
SnapshotInfo: Any = TYPES["sf_snapshot_info"]
Contents: Any = TYPES["sf_contents"]
Watcher: Any = TYPES["sf_watcher"]
Round: Any = dict(Team._fields_)["start_max"]
CollectivesCheck: Any = dict(Options._fields_)["check_collectives"]
Visitor: Any = lib.sf_list.argtypes[1]

lib.sf_queue_warnings()
VERSION: str = lib.sf_version().decode()

_ERRORS: dict[int, type[errors.Error]] = {
    INVALID: errors.UsageError,
    CONSTANTS["NOT_FOUND"]: errors.NotFoundError,
    CONSTANTS["EMPTY"]: errors.EmptyError,
    CONSTANTS["DAMAGED"]: errors.DamagedError,
    CONSTANTS["MISMATCH"]: errors.MismatchError,
    CONSTANTS["SUPERSEDED"]: errors.SupersededError,
    CONSTANTS["UNREACHABLE"]: errors.UnreachableError,
    CONSTANTS["DENIED"]: errors.DeniedError,
    CONSTANTS["LOST"]: errors.UnreachableError,
    CONSTANTS["RANKS"]: errors.RanksError,
}


def pointer_into(words: "array[int]", kind: str) -> Any:
    """The array's memory as items of that C type. The caller keeps the array alive."""
    return ctypes.cast(words.buffer_info()[0], ctypes.POINTER(TYPES[kind]))


def text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


_relay_lock = threading.RLock()
_RELAY_PATIENCE_SECONDS = 1.0


@contextmanager
def relaying() -> Iterator[None]:
    """So that no call returns while another thread has yet to log what it caused.

    Not for ever: a signal handler may have interrupted a log handler that the other waits for.
    """
    held = _relay_lock.acquire(timeout=_RELAY_PATIENCE_SECONDS)
    try:
        yield
    finally:
        if held:
            _relay_lock.release()


def _before_fork() -> None:
    """The child must inherit no lock that a thread took while it relayed."""
    _relay_lock.acquire(timeout=_RELAY_PATIENCE_SECONDS)


def _in_parent() -> None:
    with suppress(RuntimeError):
        _relay_lock.release()


def _in_child() -> None:
    global _relay_lock
    _relay_lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


def relay_messages() -> None:
    with relaying():
        while warning := lib.sf_next_warning():
            errors.warn(text(warning))
        while notice := lib.sf_next_notice():
            errors.note(text(notice))


def error_for(status: int, message: bytes | None = None) -> errors.Error | None:
    """The error of the call that just returned, if any. Also logs the warnings so far."""
    error = None
    if status not in (OK, PENDING):
        error = _ERRORS.get(status, errors.Error)(
            text(lib.sf_error_message() if message is None else message)
        )
    relay_messages()
    return error


def status_for(error: BaseException | None) -> int:
    """How a failure in Python is told to the other ranks."""
    known = (status for status, kind in _ERRORS.items() if type(error) is kind)
    return next(known, IO) if error else OK


def check(status: int, message: bytes | None = None) -> None:
    """`message` is that of a call on another thread."""
    if error := error_for(status, message):
        raise error
