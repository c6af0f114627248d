"""The process's global random state: Python's, NumPy's, PyTorch's and each GPU's."""

import importlib.util
import random
from typing import Any

from . import _frameworks


def state() -> dict[str, Any]:
    states = {module.NAME: module.random_state() for module in _frameworks.in_use()}
    return {"python": random.getstate(), **states}


def set_state(saved: dict[str, Any] | None) -> None:
    if not saved:
        return
    version, words, gaussian = saved["python"]
    random.setstate((version, tuple(words), gaussian))
    for name in _frameworks.NAMES:
        # The program may import it only later.
        if name in saved and (_frameworks.if_in_use(name) or importlib.util.find_spec(name)):
            _frameworks.named(name).set_random_state(saved[name])
