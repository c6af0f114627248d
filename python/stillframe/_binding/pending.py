"""What save() returns: a snapshot that can be waited for."""

from collections.abc import Callable

from stillframe._binding.errors import Error


class Pending:
    """A snapshot on its way to the store."""

    def __init__(self, step: int, settle: Callable[[], None]) -> None:
        self.step = step
        self._settle: Callable[[], None] | None = settle
        self._error: Error | None = None

    def wait(self) -> None:
        """Returns once the snapshot is durable, and raises if it cannot be."""
        if settle := self._settle:
            settle()
        if self._error:
            raise self._error

    @property
    def _unsettled(self) -> bool:
        return self._settle is not None

    def _conclude(self, error: Error | None) -> None:
        if self._settle:
            self._error, self._settle = error, None
