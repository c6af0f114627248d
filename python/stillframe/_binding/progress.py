"""Reading a snapshot's bytes: it is logged if it takes long, and Ctrl-C stops it."""

import time
from collections.abc import Callable, Hashable
from typing import Any

from stillframe._binding import interruptible, native
from stillframe._binding.errors import note
from stillframe._binding.native import lib

FIRST_LINE_SECONDS = 3.0
LINE_SECONDS = 10.0


def _size(count: float) -> str:
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        count /= 1000
        if count < 999.95:
            break
    return f"{count:.1f} {unit}"


class Progress:
    """Of the reads that load one snapshot."""

    def __init__(self, name: str, total_bytes: int) -> None:
        self._name, self._total_bytes = name, total_bytes
        self._started_at = time.monotonic()
        self._next_line_at = self._started_at + FIRST_LINE_SECONDS
        self._shown = False
        self._earlier_bytes = self._bytes = 0
        self._cancelled = self._writing = False
        self._refusals = 0

    def read(self, subject: Hashable, call: Callable[[], int]) -> None:
        """Once this returns or raises, nothing more is written to the tensors."""

        def watched() -> int:
            watcher = native.Watcher(self._watch)
            lib.sf_watch_reads(watcher, None)
            try:
                return call()
            finally:
                lib.sf_watch_reads(native.Watcher(), None)
                self._writing = False

        interruptible.await_latest(subject)
        self._earlier_bytes = self._bytes
        try:
            running = interruptible.Call(subject, watched)
            while not running.wait(native.WAIT_SLICE_MS / 1000):
                self._show()
        except BaseException:
            self._cancel()
            raise
        running.check()

    def finish(self) -> None:
        if self._shown:
            seconds = time.monotonic() - self._started_at
            note(
                f"read {self._name}: {_size(self._bytes)} in {seconds:.1f} s, "
                f"{_size(self._bytes / seconds)}/s"
            )

    def _watch(self, context: Any, done_bytes: int, total_bytes: int) -> bool:
        self._bytes = self._earlier_bytes + done_bytes
        self._writing = True
        if not self._cancelled:
            return True
        self._refusals += 1
        self._writing = self._refusals < 2
        return False

    def _cancel(self) -> None:
        self._cancelled = True
        while self._writing:
            time.sleep(0.005)

    def _show(self) -> None:
        now = time.monotonic()
        if now >= self._next_line_at:
            self._shown, self._next_line_at = True, now + LINE_SECONDS
            note(
                f"reading {self._name}: {_size(self._bytes)} of {_size(self._total_bytes)}, "
                f"{_size(self._bytes / (now - self._started_at))}/s"
            )
