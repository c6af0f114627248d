"""Logs what happens in the background while the program makes no call, as in a long evaluation."""

import contextlib
import threading
from collections.abc import Callable

from stillframe._binding import errors, native

LOOK_SECONDS = 1.0


class LogRelay:
    """`failures` counts failed snapshots. It gives None while a call is at work."""

    def __init__(self, location: str, failures: Callable[[], int | None]) -> None:
        self._location, self._failures = location, failures
        self._told = 0
        self._stopped = threading.Event()
        # With no thread to be had, the next call says it all.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._run, name="stillframe-log", daemon=True).start()

    def note_raised(self) -> None:
        self._told = self._failures() or self._told

    def stop(self) -> None:
        with native.relaying():
            self._stopped.set()

    def _run(self) -> None:
        seen = 0
        while not self._stopped.wait(LOOK_SECONDS):
            with native.relaying():
                if self._stopped.is_set():
                    return
                native.relay_messages()
                # A look later, so that a loop that is stepping just raises.
                if seen > self._told:
                    self._told = seen
                    errors.report(
                        f"a snapshot for {self._location} has failed. The Checkpointer's next call "
                        "raises the cause"
                    )
                seen = self._failures() or seen
