"""The outlines of the models in a state, kept from one step to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stillframe._arrays import backends


class Outlines:
    def __init__(self) -> None:
        self.known: dict[int, Any] = {}
        self._seen: set[int] | None = None

    def of(self, model: Any) -> Any:
        which = id(model)
        if self._seen and which in self._seen:
            return self.known[which]
        outline = self.known.get(which)
        if not outline or not outline.is_current():
            outline = self.known[which] = backends.training().Outline(model)
        outline.look()
        if self._seen is not None:
            self._seen.add(which)
        return outline

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Within one call nothing trains, so one look at each model serves for all."""
        self._seen = set()
        try:
            yield
        finally:
            self._seen = None
