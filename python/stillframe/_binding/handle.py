"""The library's sf_checkpointer: its lifetime, its stats, and how its latest snapshot ends."""

import ctypes
import os
import threading
from functools import partial
from typing import Any

from stillframe._binding import interruptible, native
from stillframe._binding.errors import Error, UsageError
from stillframe._binding.log_relay import LogRelay
from stillframe._binding.native import lib
from stillframe._binding.pending import Pending


class Handle:
    """Other threads may wait on it and read its stats, even while one closes it."""

    def __init__(self, location: bytes, path: bytes, options: native.Options) -> None:
        """`location` is the canonical form of `path`."""
        self.pending: Pending | None = None  # the latest snapshot for the store
        self.cancelled = False  # the latest snapshot, which is then no failure
        self._location = location
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._stats: dict[str, Any] = {}
        self._pointer: ctypes.c_void_p | None = ctypes.c_void_p()
        try:
            call = partial(lib.sf_open, path, options, self._pointer)
            interruptible.run(location, call, has_rounds=bool(options.team))
        except BaseException:
            self._free(self._pointer, patient=True)
            raise
        self.explain_end(None)
        self._log_relay = LogRelay(native.text(location), self._count_failures)

    @property
    def is_open(self) -> bool:
        """Never in a forked child."""
        return bool(self._pointer) and self._process == os.getpid()

    def get(self) -> ctypes.c_void_p:
        """For a call of the library. Raises unless it is open."""
        if self._process != os.getpid():
            raise UsageError("this Checkpointer belongs to the process that forked. Make a new one")
        if not self._pointer:
            raise UsageError(
                f"the Checkpointer for {native.text(self._location)} is closed, by close() or by "
                "a newer one on that location. Make a new one"
            )
        return self._pointer

    def settle(self, until: int, timeout_ms: int = native.WAIT_SLICE_MS) -> bool:
        """Returns whether the latest snapshot got that far. Raises its failure, once."""
        with self._lock:
            pending = self.pending
            status = lib.sf_wait(self.get(), until, timeout_ms)
            error = self.error_for(status)
            if pending and status != native.PENDING:
                pending._conclude(error)
            if error:
                raise error
            return bool(status != native.PENDING)

    def note_durable_snapshot(self, step: int) -> None:
        def settle() -> None:
            while pending._unsettled:
                self.settle(native.UNTIL_DURABLE)

        pending = self.pending = Pending(step, settle)

    def error_for(self, status: int, message: bytes | None = None) -> Error | None:
        """For a call that may return a background failure, which the caller then raises."""
        error = native.error_for(status, message)
        if error:
            self.cancelled = False
            self._log_relay.note_raised()
        return None if status == native.CANCELLED else error

    def request_stop(self, number: int) -> None:
        with self._lock:
            if self._pointer:
                lib.sf_request_stop(self._pointer, number)

    def explain_end(self, cause: str | None) -> None:
        """Why any steps after the latest snapshot are not stored; None to say nothing of them."""
        self._end_cause = None if cause is None else cause.encode(errors="replace")
        lib.sf_explain_end(self.get(), self._end_cause)

    def stats(self) -> dict[str, Any]:
        with self._lock:
            if self.is_open:
                stats = native.Stats(size=ctypes.sizeof(native.Stats))
                lib.sf_get_stats(self._pointer, stats)
                self._stats = {name: getattr(stats, name) for name, *_ in stats._fields_[1:]}
                for name in ("io", "transport", "route", "interval_reason"):
                    self._stats[name] = native.text(self._stats[name])
                if source := self._stats["resumed_from"]:
                    self._stats["resumed_from"] = native.text(source)
                for name in ("durable_step", "kept_step", "protected_step"):
                    if self._stats[name] < 0:
                        self._stats[name] = None
            return dict(self._stats)

    def close(self, *, patient: bool) -> None:
        self._log_relay.stop()
        with self._lock:
            self.stats()
            pointer, self._pointer = self._pointer, None
            self._free(pointer, patient=patient)

    def _free(self, pointer: Any, *, patient: bool) -> None:
        patient &= not interruptible.is_busy(self._location)
        interruptible.close(self._location, partial(self._close, pointer), patient=patient)

    def _close(self, pointer: Any) -> int:
        """A method, so that the cause lives for as long as the library may read it."""
        return int(lib.sf_close(pointer))

    def _count_failures(self) -> int | None:
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return None if self.cancelled else int(self.stats()["failed"])
        finally:
            self._lock.release()
