"""Replaces the methods of a Trainer and of its helpers, for the length of one train()."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class StandIns:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def put(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
        if name in own:
            self._stack.callback(own.__setitem__, name, own[name])
        else:
            self._stack.callback(own.pop, name)
        own[name] = value

    def before(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        own = getattr(owner, name)

        def method(*arguments: Any, **named: Any) -> Any:
            action()
            return own(*arguments, **named)

        self.put(owner, name, method)

    def after(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        own = getattr(owner, name)

        def method(*arguments: Any, **named: Any) -> Any:
            result = own(*arguments, **named)
            action()
            return result

        self.put(owner, name, method)
