"""Calls train_dataloader() and val_dataloader() on a resume as they were called before.

They may split the data at random or choose it by the epoch, and a resume comes at another time.
"""

from collections.abc import Callable
from typing import Any

from stillframe._core import random_state
from stillframe._tree.json_text import Rendered


class LoaderSetup:
    """Of the loaders of one of Lightning's loops."""

    def __init__(self, trainer: Any) -> None:
        self.record: dict[str, Any] | None = None  # for the snapshots
        self.saved: dict[str, Any] | None = None  # for the next call to repeat
        self._epochs = trainer.fit_loop.epoch_progress.current
        self._before: Any = None

    def call(self, set_up: Callable[[], None]) -> None:
        saved, self.saved = self.saved, None
        epochs = self._epochs
        now = random_state.state(), epochs.processed, epochs.completed
        if saved:
            random_state.set_state(saved["random"] or now[0])
            epochs.processed = epochs.completed = saved["epoch"]
        try:
            self._before = random_state.state()
            set_up()
            self.note()
        finally:
            if saved:
                random_state.set_state(now[0])
                epochs.processed, epochs.completed = now[1:]

    def note(self) -> None:
        """Once the loaders are made. Their iterators draw numbers too, which need no record."""
        before, self._before = self._before, None
        if before:
            random = None if before == random_state.state() else Rendered(before)
            self.record = {"epoch": self._epochs.processed, "random": random}
