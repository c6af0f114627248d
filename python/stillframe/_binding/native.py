"""stillframe.h, through ctypes, so that one wheel serves every Python."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

from stillframe._binding import errors

OK, INVALID, IO, PENDING, CANCELLED = 0, 1, 7, 14, 19
HOST = -1
AUTO = 2**64 - 1
START_RESUME, START_FRESH, START_APPEND, START_EXTEND = range(4)
UNTIL_DURABLE, UNTIL_PRUNED = range(2)
FOR_STEP, FOR_SAVE, FOR_END, FOR_LEAVING = range(4)
COMPRESS_OFF, COMPRESS_ON, COMPRESS_AUTO = range(3)

# Waits are cut this short so that Ctrl-C gets through.
WAIT_SLICE_MS = 100


class Tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("global_shape", POINTER(c_int64)),
        ("global_offset", POINTER(c_int64)),
        ("dimensions", c_uint32),
        ("item_bytes", c_uint32),
        ("device", c_int32),
        ("flags", c_uint32),
    )


class Streams(Structure):
    _fields_ = (("handles", POINTER(c_void_p)), ("count", c_size_t))


class State(Structure):
    _fields_ = (
        ("tensors", c_void_p),
        ("tensor_count", c_size_t),
        ("values", c_char_p),
        ("extra", c_char_p),
        ("streams", Streams),
    )


Round = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)


class Team(Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("ranks", c_uint32),
        ("node_ranks", c_uint32),
        ("context", c_void_p),
        ("start_max", Round),
        ("finish_max", Round),
    )


class Options(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("every", c_uint64),
        ("keep", c_uint64),
        ("keep_every", c_uint64),
        ("staging_bytes", c_uint64),
        ("spare_bytes", c_uint64),
        ("meta", c_char_p),
        ("start", c_int),
        ("outage_seconds", c_uint64),
        ("copies", c_uint64),
        ("team", POINTER(Team)),
        ("timeout_seconds", c_uint64),
        ("allow_non_finite", c_bool),
        ("every_seconds", c_double),
        ("overhead", c_double),
        ("daily_bytes", c_uint64),
        ("compress", c_int),
    )


class Selector(Structure):
    _fields_ = (("step", c_int64), ("tag", c_char_p))


class Stats(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("committed", c_uint64),
        ("dropped", c_uint64),
        ("failed", c_uint64),
        ("durable_step", c_int64),
        ("state_bytes", c_uint64),
        ("written_bytes", c_uint64),
        ("staging_bytes", c_uint64),
        ("spare_bytes", c_uint64),
        ("spare_peak_bytes", c_uint64),
        ("blocked_seconds", c_double),
        ("stalled_seconds", c_double),
        ("durable_seconds", c_double),
        ("interval_seconds", c_double),
        ("io", c_char_p),
        ("transport", c_char_p),
        ("route", ctypes.c_char * 512),
        ("kept", c_uint64),
        ("kept_step", c_int64),
        ("resumed_from_memory", c_bool),
        ("interval_reason", c_char_p),
        ("at_risk_steps", c_uint64),
        ("at_risk_seconds", c_double),
        ("unchanged_bytes", c_uint64),
        ("compressed", c_bool),
        ("spare_wanted_bytes", c_uint64),
        ("spare_would_save_seconds", c_double),
    )


class SnapshotInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("status", c_char_p),
        ("problem", c_char_p),
        ("tag", c_char_p),
        ("meta", c_char_p),
        ("extra", c_char_p),
        ("step", c_int64),
        ("time_ms", c_int64),
        ("attempt", c_uint64),
        ("tensor_count", c_uint64),
        ("bytes", c_uint64),
        ("stored_bytes", c_uint64),
        ("abandoned", c_bool),
        ("ranks", c_uint32),
        ("reason", c_char_p),
        ("changed_bytes", c_uint64),
        ("second_copy_bytes", c_uint64),
        ("rewritten_bytes", c_uint64),
        ("unchanged_bytes", c_uint64),
    )


class StoredTensor(Structure):
    _fields_ = (
        ("tensor", Tensor),
        ("buffer", c_uint64),
        ("offset_bytes", c_uint64),
        ("span_bytes", c_uint64),
    )


class Contents(Structure):
    _fields_ = (
        ("info", POINTER(SnapshotInfo)),
        ("values", c_char_p),
        ("tensors", POINTER(StoredTensor)),
        ("tensor_count", c_size_t),
        ("buffer_bytes", POINTER(c_uint64)),
        ("buffer_count", c_size_t),
    )


Visitor = ctypes.CFUNCTYPE(None, c_void_p, POINTER(SnapshotInfo))
Watcher = ctypes.CFUNCTYPE(c_bool, c_void_p, c_uint64, c_uint64)

lib = ctypes.CDLL(str(Path(__file__).parents[1] / "libstillframe.so"))

for _name, _result, *_arguments in (
    ("sf_error_message", c_char_p),
    ("sf_version", c_char_p),
    ("sf_queue_warnings", None),
    ("sf_next_warning", c_char_p),
    ("sf_next_notice", c_char_p),
    ("sf_path_answers", c_bool, c_char_p),
    ("sf_parse_bytes", c_bool, c_char_p, POINTER(c_uint64)),
    ("sf_parse_duration", c_bool, c_char_p, POINTER(c_double)),
    ("sf_open", c_int, c_char_p, POINTER(Options), POINTER(c_void_p)),
    ("sf_due", c_int, c_void_p, c_int64, c_int, c_int, POINTER(c_bool)),
    ("sf_due_is_durable", c_bool, c_void_p),
    ("sf_due_is_rollback", c_bool, c_void_p),
    ("sf_unstored_step", c_int64, c_void_p),
    ("sf_explain_end", None, c_void_p, c_char_p),
    ("sf_request_stop", None, c_void_p, c_int),
    ("sf_stop_signal", c_int, c_void_p),
    ("sf_digest_ahead", c_int, c_void_p, POINTER(Streams)),
    ("sf_take", c_int, c_void_p, POINTER(State), c_char_p),
    ("sf_prepare", c_int, c_void_p, POINTER(State)),
    ("sf_resume", c_int, c_void_p, c_void_p),
    ("sf_fence", c_int, c_void_p, POINTER(Streams)),
    ("sf_fence_without_spare", c_int, c_void_p),
    ("sf_cancel", c_int, c_void_p),
    ("sf_watch_reads", None, Watcher, c_void_p),
    ("sf_wait", c_int, c_void_p, c_int, c_int),
    ("sf_get_stats", None, c_void_p, POINTER(Stats)),
    ("sf_close", c_int, c_void_p),
    ("sf_list", c_int, c_char_p, Visitor, c_void_p),
    ("sf_reader_open", c_int, c_char_p, POINTER(Selector), POINTER(c_void_p)),
    ("sf_reader_contents", POINTER(Contents), c_void_p),
    ("sf_origin_reader", c_int, c_void_p, c_char_p, POINTER(Selector), POINTER(c_void_p)),
    ("sf_resume_reader", c_int, c_void_p, POINTER(Selector), POINTER(c_void_p)),
    ("sf_reader_rank_contents", c_int, c_void_p, c_uint32, POINTER(POINTER(Contents))),
    ("sf_reader_rank_read", c_int, c_void_p, c_uint32, c_void_p, c_size_t),
    ("sf_reader_rank_fingerprints", c_int, c_void_p, c_uint32, c_void_p),
    ("sf_reader_max", c_int, c_void_p, c_void_p, c_size_t),
    ("sf_reader_vote", c_int, c_void_p, c_int, c_char_p),
    ("sf_reader_fall_back", c_int, c_void_p),
    ("sf_reader_close", None, c_void_p),
):
    getattr(lib, _name).restype = _result
    getattr(lib, _name).argtypes = _arguments

lib.sf_queue_warnings()
VERSION: str = lib.sf_version().decode()

_ERRORS: dict[int, type[errors.Error]] = {
    INVALID: errors.UsageError,
    2: errors.NotFoundError,
    3: errors.EmptyError,
    4: errors.DamagedError,
    5: errors.MismatchError,
    10: errors.SupersededError,
    15: errors.UnreachableError,
    16: errors.DeniedError,
    17: errors.UnreachableError,
    18: errors.RanksError,
}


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
        error = _ERRORS.get(status, errors.Error)(text(message or lib.sf_error_message()))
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
