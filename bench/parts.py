"""What the benchmark can measure. A part's module is imported only when it runs."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from bench.harness import tables
from bench.harness.options import Options

TORCH_SAVE, DCP_BEST = "blocking.TorchSave", "dcp.Best"


@dataclass
class Part:
    measure: Callable[[Options], Any]  # returns what JSON can hold, or dataclasses of that
    show: Callable[..., None]  # prints that from JSON; neighbours that share it get one call
    needs_root: bool = False
    trains: bool = False  # the chosen workload
    peer: bool = False  # the benchmark does not fail with it


def _load(module: str) -> ModuleType:
    return importlib.import_module(f"bench.scenarios.{module}")


def _plain(module: str, most_rounds: int = 1000) -> Callable[[Options], Any]:
    """Calls the module's measure_MODULE(directory, rounds)."""
    return lambda options: getattr(_load(module), f"measure_{module}")(
        options.directory, min(options.rounds, most_rounds)
    )


def _saver(name: str, **how: bool) -> Part:
    return Part(
        lambda options: _load("training").measure_saver(name, options, **how),
        tables.print_savers,
        trains=True,
        peer=not name.startswith("own."),
    )


def _killed(*peer: str) -> Part:
    return Part(
        lambda options: _load("kills").measure_kills(options, *peer),
        tables.print_kills,
        trains=True,
        peer=bool(peer),
    )


def _training(module: str, show: Callable[..., None]) -> Part:
    """Calls the module's measure_MODULE(options)."""
    return Part(
        lambda options: getattr(_load(module), f"measure_{module}")(options), show, trains=True
    )


def _zero(stage: int, **how: bool) -> Part:
    return Part(
        lambda options: _load("zero").measure_zero(options, stage, **how),
        tables.print_frameworks,
        trains=True,
    )


def _schedule(options: Options) -> Any:
    plot = options.directory.parent / "schedule.png"
    return _load("schedule").measure_schedule(options.directory, plot)


PARTS = {
    "torch.save": _saver(TORCH_SAVE),  # first, since it sets the interval
    "stillframe": _saver("own.Stillframe", beside_disk=True, beside_floor=True),
    "floor": _saver("own.Stillframe", beside_floor=True),  # quicker, without the disk
    "compressed": _saver("own.Compressed", beside_disk=True),
    "auto": _saver("own.CompressedIfFaster", beside_disk=True),
    "spare": _saver("own.WithSpare"),
    "server": _saver("own.ThroughServer", beside_disk=True),
    "safetensors": _saver("blocking.Safetensors"),
    "dcp": _saver("dcp.Defaults"),
    "dcp-best": _saver(DCP_BEST),
    "torch-checkpointing": _saver("checkpointing.TorchCheckpointing"),
    "nvidia-resiliency-ext": _saver("nvrx.Nvrx"),
    "torchsnapshot": _saver("snapshot.TorchSnapshot"),
    "datastates": _saver("datastates.DataStates"),
    "copy": _saver("blocking.CopyOnly"),
    "kill-stillframe": _killed(),
    "kill-torch.save": _killed("torch.save", TORCH_SAVE),
    "kill-dcp": _killed("dcp-best", DCP_BEST),
    "restart": _training("restart", tables.print_restarts),
    "machines": Part(
        lambda o: _load("restart").measure_machines(o), tables.print_restarts, trains=True
    ),
    "replacement": replace(_training("replacement", tables.print_replacement), needs_root=True),
    "trainer": _training("trainer", tables.print_frameworks),
    "lightning": _training("lightning", tables.print_frameworks),
    "zero-2": _zero(2),
    "zero-3": _zero(3),
    "zero-offload": _zero(2, offloads=True),
    "first": _training("first", tables.print_first),
    "idle": _training("idle", tables.print_idle),
    "recovery": _training("recovery", tables.print_recovery),
    "resume": _training("resume", print),
    "host": Part(_plain("host", 5), tables.print_host),
    "clients": Part(_plain("clients", 3), tables.print_clients),
    "drives": Part(_plain("drives", 5), tables.print_drives, needs_root=True),
    "scale": Part(_plain("scale", 3), lambda found: _load("scale").print_scale(found)),
    "rounds": Part(
        _plain("rounds"), lambda found: _load("rounds").print_rounds(found), needs_root=True
    ),
    "bucket": Part(_plain("bucket", 5), tables.print_bucket),
    "codec": Part(_plain("codec", 5), tables.print_codec),
    "lora": Part(lambda o: _load("lora").measure_lora(o.directory), tables.print_lora),
    "schedule": Part(_schedule, tables.print_phases, needs_root=True),
}
GROUPS = {
    "peers": [n for n, part in PARTS.items() if part.peer and part.show is tables.print_savers],
    "deepspeed": [name for name in PARTS if name.startswith("zero-")],
    "kills": [name for name, part in PARTS.items() if part.show is tables.print_kills],
}


def measure(name: str, options: Options) -> Any:
    """By name, since a lambda cannot be sent to another process."""
    return PARTS[name].measure(options)
