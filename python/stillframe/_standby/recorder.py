"""Records each import of an installed module in a cold start, and what the script had set."""

from __future__ import annotations

import _thread
import os
import sys
import time

from . import files, hook
from .surroundings import Surroundings, differing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import FrameType
    from typing import Any

    from .orders import Orders

# A file system's clock lags a little behind the process's.
_CLOCK_SLACK_NS = 20_000_000


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in differing(before, after)}


def made_cold(name: str, why: str) -> str:
    return f"the imports from {name} on are made cold, since {why}"


def _is_users_frame(frame: FrameType | None) -> bool:
    while frame and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else "<frozen>"
    return "runpy" in file or not (file.startswith("<frozen") or files.is_installed(file))


class Recorder:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._thread = orders, _thread.get_ident()
        self._imports: list[dict[str, Any]] = []
        self._stop: str | None = None
        self._stamps: dict[str, Any] = {}
        self._folders = set(sys.path)
        self._seen, self._packages = set(sys.modules), set[str]()
        self._main: str | None = None
        self._surroundings = Surroundings()
        if sys.argv[0] == "-c":
            self._surroundings.add_source(sys.orig_argv[-len(sys.argv)])
        self._environment, self._path = dict(os.environ), list(sys.path)
        hook.listen(lambda name, frame: self._safely(self._before, name, frame))

    def _safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """A failure to record must not fail the script."""
        try:
            return action(*arguments)
        except Exception as error:
            self._stop = f"later imports are made cold, since recording them failed with {error!r}"
            return None

    def _take_new_modules(self) -> dict[str, str]:
        """Stamps their files, and returns those that are the user's own."""
        main = files.file_of(sys.modules.get("__main__"))
        new = sys.modules.keys() - self._seen | ({"__main__"} if main != self._main else set())
        self._seen |= new
        self._main = main
        found = {name: file for name in new if (file := files.file_of(sys.modules.get(name)))}
        own = {
            name: file
            for name, file in found.items()
            if not files.is_installed(file) and (file != main or name == "__main__")
        }
        self._stamps |= {
            file: files.stamp(file) for file in found.values() if file not in self._stamps
        }
        self._packages |= {name.partition(".")[0] for name in new - own.keys()}
        return own

    def _before(self, name: str, frame: FrameType | None) -> Callable[[], None] | None:
        if (
            self._stop
            or name in sys.modules
            or (os.getpid(), _thread.get_ident()) != (self._orders.pid, self._thread)
        ):
            return None
        # Before the next of the user's modules runs, so that what it sets is seen to change.
        for own, file in self._take_new_modules().items():
            self._surroundings.add_own_module(own, file)
        package = name.partition(".")[0]
        if not files.is_installed_package(package):
            return None
        is_limited = len(self._imports) == self._orders.limit
        if why := self._orders.why_limited if is_limited else self._surroundings.before_import():
            self._stop_at(name, why)
            return None
        entry = {
            "name": name,
            # A restart is sure to ask for this name, so the standby can check and show it then.
            "opens_group": package not in sys.modules and _is_users_frame(frame),
            "environment": changes(self._environment, dict(os.environ)),
            "path": [os.fspath(folder) for folder in sys.path] if sys.path != self._path else None,
            "directory": os.getcwd(),
            "changed_by_script": set(self._surroundings.changed_by_script),
        }
        self._folders.update(os.path.abspath(folder) for folder in sys.path)
        since = time.time_ns() - _CLOCK_SLACK_NS
        return lambda: self._safely(self._after, entry, since)

    def _after(self, entry: dict[str, Any], since: int) -> None:
        why = self._surroundings.after_import()
        for file in self._take_new_modules().values():
            # A package may write a module as it loads.
            if (self._stamps[file] or (since,))[0] >= since:
                del self._stamps[file]
            else:
                why = f"it imports {file}"
        if why:
            return self._stop_at(entry["name"], why)
        self._imports.append(entry | {"fails": entry["name"] not in sys.modules})
        self._environment, self._path = dict(os.environ), list(sys.path)

    def _stop_at(self, name: str, why: str) -> None:
        self._stop = made_cold(name, why)

    def finish(self) -> None:
        hook.listen(None)
        self._safely(self._write)

    def _write(self) -> None:
        self._take_new_modules()
        record = {
            "imports": self._imports,
            "stop": self._stop,
            "environment": dict(os.environ),
            "stamps": self._stamps,
            "packages": self._packages,
            "listings": {folder: files.listing(folder, self._packages) for folder in self._folders},
        }
        self._orders.write_record(self._orders.worker, record)
