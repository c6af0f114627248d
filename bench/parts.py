"""What the benchmark can measure. A part's module is imported only when it runs."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from . import tables


@dataclass
class Options:
    directory: Path  # empty, and removed afterwards
    rounds: int


@dataclass
class Part:
    measure: Callable[[Options], Any]  # returns what JSON can hold, or dataclasses of that
    show: Callable[[Any], None]  # prints that, as it comes back from JSON
    needs_root: bool = False


def _load(module: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{module}")


def _plain(module: str, most_rounds: int = 1000) -> Callable[[Options], Any]:
    """Calls the module's measure_MODULE(directory, rounds)."""
    return lambda options: getattr(_load(module), f"measure_{module}")(
        options.directory, min(options.rounds, most_rounds)
    )


def _saver(name: str) -> Part:
    return Part(lambda options: _load("training").measure(name, options), tables.print_saver)


def _schedule(options: Options) -> Any:
    plot = options.directory.parent / "schedule.png"
    return _load("schedule").measure_schedule(options.directory, plot)


PARTS = {
    "stillframe": _saver("Stillframe"),
    "compressed": _saver("StillframeCompressed"),
    "server": _saver("StillframeServer"),
    "peers": _saver("peers"),
    "trainer": Part(_plain("trainer"), tables.print_rows),
    "lightning": Part(_plain("lightning"), tables.print_rows),
    "recovery": Part(
        lambda o: _load("recovery").measure_recovery(o.directory), tables.print_recovery
    ),
    "resume": Part(lambda o: _load("resume").kill_and_resume(o.directory), print),
    "host": Part(_plain("host", 5), tables.print_host),
    "clients": Part(
        lambda o: _load("server").measure_clients(o.directory, min(o.rounds, 3)),
        tables.print_clients,
    ),
    "drives": Part(_plain("drives", 5), tables.print_drives, needs_root=True),
    "codec": Part(_plain("codec", 5), tables.print_codec),
    "lora": Part(lambda o: _load("lora").measure_lora(o.directory), tables.print_lora),
    "schedule": Part(_schedule, tables.print_phases, needs_root=True),
}
