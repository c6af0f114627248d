"""What a script may do between two imports that a standby could not do in its place.

Variables, sys.path and the directory are not among these, since the standby reproduces them.
"""

from __future__ import annotations

import os
import sys

from .files import namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A script and an import may each change these, but then the order matters.
_SHARED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "the root logger": ("logging", lambda m: (m.root.level, *map(id, m.root.handlers))),
    "the state of `random`": ("random", lambda m: hash(m.getstate())),
    "NumPy's random state": (
        "numpy.random",
        lambda m: hash((m.get_state()[1].tobytes(), m.get_state()[2])),
    ),
    "PyTorch's random state": ("torch", lambda m: hash(bytes(m.get_rng_state().tolist()))),
    "a signal's handler": (
        "_signal",
        lambda m: [repr(m.getsignal(n)) for n in (m.SIGINT, m.SIGTERM, m.SIGUSR1)],
    ),
}


def _read_shared() -> dict[str, Any]:
    found = {}
    for what, (name, read) in _SHARED.items():
        try:
            found[what] = read(sys.modules[name])
        except Exception:  # It is not loaded, or not as expected.
            continue
    return found


def _differing(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    return {what for what in before if before[what] != after.get(what)}


class Surroundings:
    def __init__(self) -> None:
        self._assigned: set[str] = set()  # the attributes that the user's files may set
        self._stubbed: set[str] = set()  # the names that they may put in sys.modules
        self._own: set[str] = set()
        self._calls_putenv = False
        self._changed_by_script: set[str] = set()
        self._shared, self._inputs = _read_shared(), self._read_inputs()

    def add_own_module(self, name: str, file: str) -> None:
        """Looking only at the names that its text could assign keeps each later look quick."""
        try:
            with open(file, encoding="utf-8", errors="replace") as opened:
                text = opened.read() if file.endswith(".py") or name == "__main__" else ""
        except OSError:
            return
        self._own.add(name)
        self.add_source(text)

    def add_source(self, text: str) -> None:
        targets = ("".join(piece.rsplit(None, 1)[-1:]) for piece in text.split("=")[:-1])
        names = {
            word.rpartition(".")[2]
            for word in targets
            if "." in word and not word.startswith("self.")
        }
        quoted = set(text.replace("'", '"').split('"'))
        if "setattr(" in text or "patch(" in text or "patch.object(" in text:
            names |= {word.rpartition(".")[2] for word in quoted}
        self._assigned |= set(filter(str.isidentifier, names))
        if "sys.modules" in text:
            self._stubbed |= {word for word in quoted if word.replace(".", "_").isidentifier()}
        self._calls_putenv |= "os.putenv(" in text
        # What it holds now may be an earlier file's doing, which must still be noticed.
        self._inputs = self._read_inputs() | self._inputs

    def _read_inputs(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "sys.meta_path": len(sys.meta_path),
            "the CPU affinity": os.sched_getaffinity(0),
            "sys.argv": repr(sys.argv[1:]),
        }
        for name in self._stubbed:
            found[f"sys.modules[{name!r}]"] = (
                0 if name in self._own else id(sys.modules.get(name, sys))
            )
        for name, module in list(sys.modules.items()) if self._assigned else ():
            namespace = namespace_of(module)
            if name not in self._own:
                for key in self._assigned & namespace.keys():
                    found[f"{name}.{key}"] = id(namespace[key])
        return found

    def before_import(self) -> str | None:
        """Why this import and the later ones cannot be made early, or None."""
        shared = _read_shared()
        self._changed_by_script |= _differing(self._shared, shared)
        self._shared = shared
        inputs = self._read_inputs()
        changed = {
            what for what, value in inputs.items() if value and self._inputs.get(what) != value
        }
        if self._calls_putenv:
            return "the script calls os.putenv()"
        return f"the script sets {min(changed)} first" if changed else None

    def after_import(self) -> str | None:
        shared, before = _read_shared(), self._shared
        self._shared, self._inputs = shared, self._read_inputs()
        both = self._changed_by_script & _differing(before, shared)
        return f"it changes {min(both)}, and the script does so first" if both else None
