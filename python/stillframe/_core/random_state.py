"""The process's global random state: Python's, NumPy's, PyTorch's and each GPU's."""

import importlib.util
import random
from collections.abc import Callable
from typing import Any

from stillframe._arrays import backends


def capture() -> Callable[[], dict[str, Any]]:
    """Reads it now. The result turns it into plain values, which takes longer."""
    python = random.getstate()
    found = [(module, module.raw_random_state()) for module in backends.in_use()]
    return lambda: {"python": python} | {m.NAME: m.plain_random_state(raw) for m, raw in found}


def state() -> dict[str, Any]:
    return capture()()


def set_state(saved: dict[str, Any] | None) -> None:
    if not saved:
        return
    version, words, gaussian = saved["python"]
    random.setstate((version, tuple(words), gaussian))
    for name in backends.NAMES:
        # The program may import it only later.
        if name in saved and (backends.if_in_use(name) or importlib.util.find_spec(name)):
            backends.named(name).set_random_state(saved[name])
