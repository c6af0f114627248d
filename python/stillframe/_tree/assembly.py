"""Turns a stored tree into new values. Those made of tensors are finished after the read."""

from collections.abc import Callable
from typing import Any

from stillframe._arrays import backends
from stillframe._tree.decode import Composite, Scalar, Stored, rebuild


class Unfinished:
    """Stands for a composite tensor, which can be put together only once its parts are read."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.build = build


class Assembly:
    def __init__(self, new_tensor: Callable[[Stored, Any], Any]) -> None:
        self._new_tensor = new_tensor
        self._has_unfinished = False

    def new(self, saved: Any, device: Any = None) -> Any:
        """The saved value with new tensors, tied as they were."""
        if isinstance(saved, Stored):
            return self._new_tensor(saved, device)
        if isinstance(saved, Composite):
            return self._composite(saved, self.new(saved.parts, device), device)
        if isinstance(saved, Scalar):
            return backends.training().new_scalar(saved)
        return rebuild(saved, lambda _, item: self.new(item, device))

    def _composite(self, saved: Composite, parts: Any, device: Any) -> Unfinished:
        training = backends.training()
        kind = training.find_class(saved.kind)
        details = self.new(saved.details, device)
        self._has_unfinished = True
        return Unfinished(
            lambda: training.assemble(
                kind, self.finished(parts), self.finished(details), saved.options
            )
        )

    def finished(self, value: Any) -> Any:
        """After the read: the value with its composite tensors put together."""
        if isinstance(value, Unfinished):
            return value.build()
        if not self._has_unfinished:
            return value
        return rebuild(value, lambda _, item: self.finished(item))
