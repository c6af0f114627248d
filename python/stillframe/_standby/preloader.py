"""Makes a record's imports early, hides them, and shows them as the restarted script asks.

They are shown in groups, each of which begins where the script itself imports a new package.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys

from . import early_import, hook
from .early_import import EarlyImport, set_variables
from .recorder import changes, made_cold

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from types import FrameType
    from typing import Any

    from .orders import Orders


class Preloader:
    def __init__(self, orders: Orders, record: dict[str, Any]) -> None:
        self._orders, self._record = orders, record
        self._path, self._filters = list(sys.path), list(early_import.filters())
        self._imports: list[EarlyImport] = []
        self._hidden: dict[str, Any] = {}
        self._lock = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        self._shown = self._checked = 0  # so many of the imports are
        self.stop: str | None = record["stop"]
        set_in_group: set[str] = set()
        for entry in record["imports"]:
            if len(self._imports) == orders.limit:
                self.stop = made_cold(entry["name"], orders.why_limited)
                break
            set_in_group = (
                set() if entry["opens_group"] else set_in_group | entry["environment"].keys()
            )
            self._make(entry, set_in_group)

    def _make(self, entry: dict[str, Any], set_in_group: set[str]) -> None:
        set_variables(entry["environment"])
        if entry["path"] is not None:
            sys.path[:] = entry["path"]
        try:
            os.chdir(entry["directory"])
        except OSError:
            self._orders.start_again(len(self._imports), f"{entry['directory']} is gone")
        made = EarlyImport(entry, set_in_group)
        if made.failure:
            self._orders.start_again(len(self._imports), made.failure)
        self._imports.append(made)

    def heeded(self, variables: Mapping[str, Any]) -> str | None:
        """One of them on which an import may depend."""
        return min(
            (name for name in variables for made in self._imports if made.heeds(name)), default=None
        )

    def take_over(self) -> None:
        """Leaves the interpreter as Python's own start-up would have."""
        set_variables(changes(os.environ, self._orders.environment))
        os.chdir(self._orders.directory)
        sys.path[:] = self._path
        for folder in [folder for folder, finder in sys.path_importer_cache.items() if not finder]:
            del sys.path_importer_cache[folder]
        early_import.set_filters(self._filters)
        for made in self._imports:
            self._hidden |= {
                name: sys.modules.pop(name) for name in made.modules if name in sys.modules
            }
        self._show_rest_of_group()
        hook.listen(self._before)
        # The hidden modules' own exit handlers run after this one, and may look for them.
        atexit.register(self._show_all_modules)

    def _show_modules(self, made: EarlyImport) -> None:
        for name in made.modules:
            if name in self._hidden:
                sys.modules.setdefault(name, self._hidden[name])
                del self._hidden[name]

    def _show_all_modules(self) -> None:
        for made in self._imports:
            self._show_modules(made)

    def _show_next(self) -> None:
        made = self._imports[self._shown]
        self._shown += 1
        self._show_modules(made)
        made.show()

    def _show_rest_of_group(self) -> None:
        while self._shown < len(self._imports) and not self._imports[self._shown].opens_group:
            self._show_next()

    def _doubt(self, number: int, what: str) -> None:
        """Some of the script has run, as it would have before any crash."""
        if os.getpid() == self._orders.pid:
            why = f"the script had set {what} otherwise in the try before"
            self._orders.note(f"starting again, cold, since {why}")
            self._orders.start_again(number, f"{what} differs from try to try")

    def _check_shown(self, expected: dict[str, str]) -> None:
        differing = changes(expected, os.environ)
        for number in range(self._checked, self._shown):
            for name in differing:
                if self._imports[number].heeds(name, late=True):
                    self._doubt(number, name)

    def _open_group(self) -> None:
        made = self._imports[self._shown]
        self._check_shown(made.environment)
        for name in filter(made.heeds, changes(made.environment, os.environ)):
            self._doubt(self._shown, name)
        if [os.fspath(folder) for folder in sys.path] != made.path:
            self._doubt(self._shown, "sys.path")
        if os.getcwd() != made.directory:
            self._doubt(self._shown, "the directory")
        self._checked = self._shown + 1
        self._show_next()
        self._show_rest_of_group()

    def _before(self, name: str, frame: FrameType | None) -> None:
        if name not in self._hidden:
            return
        with self._lock:
            while name in self._hidden and self._shown < len(self._imports):
                self._open_group()

    def finish(self) -> None:
        hook.listen(None)
        self._check_shown(self._record["environment"])
        # What this try has not asked for stays loaded, or it would be loaded twice.
        self._show_all_modules()
