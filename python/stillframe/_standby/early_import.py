"""One import that a standby makes ahead of the script, with what it reads, sets and prints."""

from __future__ import annotations

import _warnings
import atexit
import os
import sys

from . import files, surroundings
from .recorder import changes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

# torchrun gives these anew at each rendezvous. No shared library reads them as it loads.
_RENDEZVOUS = ("TORCHELASTIC_", "MASTER_", "RANK", "ROLE_", "GROUP_", "WORLD_SIZE")


def set_variables(wanted: Mapping[str, str | None]) -> None:
    for name, value in wanted.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def set_filters(wanted: list[Any]) -> None:
    if warnings := sys.modules.get("warnings"):
        warnings.resetwarnings()
    filters()[:] = wanted


def filters() -> list[Any]:
    return getattr(sys.modules.get("warnings"), "filters", _warnings.filters)


def _holds_gpu() -> bool:
    ctypes = sys.modules.get("ctypes")
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD) if ctypes else None
    except OSError:
        return False
    if not ctypes or not driver:
        return False
    context = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return bool(context.value)


class EarlyImport:
    def __init__(self, entry: dict[str, Any], set_in_group: set[str]) -> None:
        """Makes it. `set_in_group` are the variables that the script sets after its group opens."""
        self.name, self.opens_group = entry["name"], entry["opens_group"]
        self._set_in_group = set_in_group
        self.environment, self.path, self.directory = dict(os.environ), list(sys.path), os.getcwd()
        self._read: set[str] = set()
        self._may_read_any = False
        self._exit_handlers: list[tuple[Any, Any, Any]] = []
        self._output: list[tuple[str, str]] = []
        self._earlier_filters, earlier_modules = list(filters()), set(sys.modules)
        shared = surroundings.read_shared()
        self.failure = (
            self._run(entry["fails"])
            # It may set what it left alone in the first try, where the script had set it already.
            or surroundings.conflict(shared, entry["changed_by_script"])
            or ("it takes GPU memory" if _holds_gpu() else None)
        )
        self.modules = [name for name in list(sys.modules) if name not in earlier_modules]
        self._may_read_any |= any(
            (files.file_of(sys.modules[name]) or "").endswith(".so") for name in self.modules
        )
        self._written, self._later_path = (
            changes(self.environment, dict(os.environ)),
            list(sys.path),
        )
        self._new_filters = [entry for entry in filters() if entry not in self._earlier_filters]

    def _run(self, fails: bool) -> str | None:
        kind: Any = type(os.environ)
        get, iterate, listed = kind.__getitem__, kind.__iter__, set[str]()

        def noting_get(environment: Any, name: str) -> Any:
            is_copying = name in listed and sys._getframe(1).f_code.co_name not in (
                "get",
                "__contains__",
            )
            listed.discard(name) if is_copying else self._read.add(name)
            return get(environment, name)

        def noting_iterate(environment: Any) -> Iterator[str]:
            self._may_read_any = True
            listed.update(names := list(iterate(environment)))
            return iter(names)

        register = atexit.register

        def noting_register(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if atexit.register is noting_register:
                self._exit_handlers.append((function, arguments, keywords))
            return register(function, *arguments, **keywords)

        atexit.register = noting_register
        streams = [self._hold_back(name) for name in ("stdout", "stderr")]
        kind.__getitem__, kind.__iter__ = noting_get, noting_iterate
        try:
            __import__(self.name)
        except BaseException as error:
            return None if fails else f"it raises {type(error).__name__} when it is made early"
        finally:
            kind.__getitem__, kind.__iter__, atexit.register = get, iterate, register
            for stream in streams:
                stream.pop("write", None)
        return None

    def _hold_back(self, name: str) -> dict[str, Any]:
        """The stream itself stays, since a module may keep it, or ask if it is a terminal."""
        stream = getattr(sys, f"__{name}__")
        attributes = files.namespace_of(stream)

        def write(text: str) -> int:
            if attributes.get("write") is not write:
                return int(stream.write(text))
            self._output.append((name, text))
            return len(text)

        attributes["write"] = write
        return attributes

    def heeds(self, variable: str, late: bool = False) -> bool:
        """Whether its outcome may depend on it. If `late`, the group's opening has been checked."""
        unseen = variable in self._set_in_group if late else not variable.startswith(_RENDEZVOUS)
        # Any import may start CUDA's driver, which reads its variables once.
        return variable in self._read or (
            unseen and (self._may_read_any or variable.startswith("CUDA_"))
        )

    def show(self) -> None:
        """Does now what it did to the process, but for loading its modules."""
        set_variables(self._written)
        sys.path[:0] = [folder for folder in self._later_path[:1] if folder not in self.path]
        sys.path.extend(folder for folder in self._later_path[1:] if folder not in self.path)
        # They are to run before those that the script has registered so far.
        for function, _, _ in self._exit_handlers:
            atexit.unregister(function)
        for function, arguments, keywords in self._exit_handlers:
            atexit.register(function, *arguments, **keywords)
        # The script's own filters may be meant to hide the warnings among its output.
        filtered = filters() != self._earlier_filters
        if self._new_filters:
            set_filters(self._new_filters + filters())
        for name, text in self._output:
            if not (filtered and name == "stderr"):
                getattr(sys, name).write(text)
