"""What a script may do between two imports that a standby could not do in its place.

Variables, sys.path and the directory are not among these, since the standby reproduces them.
"""

from __future__ import annotations

import sys

from .files import namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    # What each is called, the module that has it, and how to read it from that.
    Settings = dict[str, tuple[str, Callable[[Any], Any]]]

# What an import builds may depend on these, so the script must leave them alone until then.
_INPUTS: Settings = {
    "sys.stdout or sys.stderr": ("sys", lambda m: (id(m.stdout), id(m.stderr))),
    "sys.argv": ("sys", lambda m: m.argv[1:]),
    "sys.meta_path": ("sys", lambda m: len(m.meta_path)),
    "the CPU affinity": ("os", lambda m: m.sched_getaffinity(0)),
    "the locale": ("_locale", lambda m: m.setlocale(m.LC_ALL)),
    "the decimal context": ("decimal", lambda m: (m.getcontext().prec, m.getcontext().rounding)),
    "PyTorch's default dtype": ("torch", lambda m: m.get_default_dtype()),
    "PyTorch's default device or another mode": (
        "torch",
        lambda m: (
            m._C._len_torch_function_stack(),
            m._C._len_torch_dispatch_stack(),
            m._C._get_default_device(),
        ),
    ),
    "PyTorch's gradient or autocast mode": (
        "torch",
        lambda m: (m.is_grad_enabled(), m.is_autocast_enabled("cpu")),
    ),
    "NumPy's handling of errors": ("numpy", lambda m: m.geterr()),
    "JAX's config": ("jax", lambda m: repr(m.config.values)),
}
# A script and an import may each change these, but then the order matters.
_SHARED: Settings = {
    "the state of `random`": ("random", lambda m: hash(m.getstate())),
    "NumPy's random state": (
        "numpy.random",
        lambda m: hash((m.get_state()[1].tobytes(), m.get_state()[2])),
    ),
    "PyTorch's random state": ("torch", lambda m: hash(bytes(m.get_rng_state().tolist()))),
    "PyTorch's determinism": (
        "torch",
        lambda m: (
            m.are_deterministic_algorithms_enabled(),
            m.backends.cudnn.benchmark,
            m.backends.cudnn.deterministic,
        ),
    ),
    "PyTorch's precision": (
        "torch",
        lambda m: (m.backends.cuda.matmul.fp32_precision, m.backends.cudnn.conv.fp32_precision),
    ),
    "a signal's handler": (
        "_signal",
        lambda m: [repr(m.getsignal(n)) for n in (m.SIGINT, m.SIGTERM, m.SIGUSR1)],
    ),
    "the start method": ("multiprocessing", lambda m: m.get_start_method(allow_none=True)),
    "the recursion limit": ("sys", lambda m: m.getrecursionlimit()),
    "the limit on open files": ("resource", lambda m: m.getrlimit(m.RLIMIT_NOFILE)),
}
_ABSENT = object()


def _read(settings: Settings) -> dict[str, Any]:
    found = {}
    for what, (name, read) in settings.items():
        try:
            found[what] = read(sys.modules[name])
        except Exception:  # It is not loaded, or not as expected.
            continue
    return found


def read_shared() -> dict[str, Any]:
    found = _read(_SHARED)
    logging = namespace_of(sys.modules.get("logging"))
    loggers = (
        [logging["root"], *logging["root"].manager.loggerDict.values()] if "root" in logging else []
    )
    for logger in loggers:
        if isinstance(logger, logging["Logger"]) and (
            logger.level or logger.handlers or not logger.propagate
        ):
            found[f"the logger {logger.name}"] = (
                logger.level,
                logger.propagate,
                *map(id, logger.handlers),
            )
    return found


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    return {what for what in {*before, *after} if before.get(what) != after.get(what)}


def conflict(before: dict[str, Any], changed_by_script: set[str]) -> str | None:
    """After an import, given read_shared() from before it."""
    both = changed_by_script & differing(before, read_shared())
    return f"it changes {min(both)}, and the script does so first" if both else None


class Surroundings:
    def __init__(self) -> None:
        self.changed_by_script: set[str] = set()
        self._assigned: set[str] = set()  # the attributes that the user's files may set
        self._stubbed: set[str] = set()  # the names that they may put in sys.modules
        self._own = {"__main__"}
        self._calls_putenv = False
        self._remember()

    def _remember(self) -> None:
        """All is copied, since a file is read only after it has begun to run."""
        self._shared, self._inputs, self._modules = read_shared(), _read(_INPUTS), dict(sys.modules)
        self._namespaces = {name: namespace_of(m).copy() for name, m in self._modules.items()}

    def add_own_module(self, name: str, file: str) -> None:
        self._own.add(name)
        try:
            with open(file, "rb") as opened:
                text = opened.read() if file.endswith(".py") or name == "__main__" else b""
        except OSError:
            return
        self.add_source(text.decode(errors="replace"))

    def add_source(self, text: str) -> None:
        """Libraries rebind their own names all the time, so only those in the user's text count."""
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

    def _patches(self) -> set[str]:
        found = {
            f"sys.modules[{name!r}]"
            for name in self._stubbed - self._own
            if sys.modules.get(name, _ABSENT) is not self._modules.get(name, _ABSENT)
        }
        for name, earlier in self._namespaces.items() if self._assigned else ():
            namespace = {} if name in self._own else namespace_of(self._modules[name])
            for key in self._assigned & namespace.keys():
                if namespace[key] is not earlier.get(key, _ABSENT):
                    found.add(f"{name}.{key}")
        return found

    def before_import(self) -> str | None:
        """Why this import and the later ones cannot be made early, or None."""
        if self._calls_putenv:
            return "the script calls os.putenv()"
        if changed := self._patches() | differing(self._inputs, _read(_INPUTS)):
            return f"the script sets {min(changed)} first"
        # Only now, since a mode of PyTorch's could take this for a part of what it traces.
        shared = read_shared()
        self.changed_by_script |= differing(self._shared, shared)
        self._shared = shared
        return None

    def after_import(self) -> str | None:
        why = conflict(self._shared, self.changed_by_script)
        self._remember()
        return why
