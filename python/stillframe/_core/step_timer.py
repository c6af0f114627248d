"""How soon the next step() is to be expected."""

import time
from collections import deque

_STEPS_AWAITED = 4
_LEAST_SECONDS = 1.0


class StepTimer:
    def __init__(self) -> None:
        self.entered_at = 0.0  # the call under way, or 0
        self._left_at = time.monotonic()
        self._gaps: deque[float] = deque([0.0], maxlen=5)
        self._longest_call = 0.0

    def __enter__(self) -> None:
        self.entered_at = time.monotonic()

    def __exit__(self, *details: object) -> None:
        now = time.monotonic()
        self._longest_call = max(self._longest_call, now - (self.entered_at or now))
        self._gaps.append(now - self._left_at)
        self.entered_at, self._left_at = 0.0, now

    def is_overdue(self) -> bool:
        """Goes by the median, since one gap may hold an evaluation."""
        typical = sorted(self._gaps)[len(self._gaps) // 2]
        patience = max(_LEAST_SECONDS, _STEPS_AWAITED * typical)
        if entered_at := self.entered_at:
            return time.monotonic() > entered_at + patience + 2 * self._longest_call
        return time.monotonic() > self._left_at + patience
