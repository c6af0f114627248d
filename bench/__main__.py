import argparse
import dataclasses
import gc
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from . import tables
from .codec import measure_codec
from .drives import measure_members, measure_raw
from .host import measure_host
from .lightning import measure_lightning
from .lora import measure_lora
from .recovery import measure_recovery
from .resume import kill_and_resume
from .savers import Stillframe, StillframeCompressed, StillframeServer
from .schedule import measure_schedule
from .server import measure_clients
from .trainer import measure_trainer
from .training import measure_peers, measure_stillframe
from .workload import Workload

SAVERS = {"stillframe": Stillframe, "compressed": StillframeCompressed, "server": StillframeServer}
PARTS = (
    *SAVERS,
    "peers",
    "host",
    "clients",
    "drives",
    "recovery",
    "trainer",
    "lightning",
    "codec",
    "lora",
    "schedule",
    "resume",
)


def _measure_training(directory: Path, parts: list[str], rounds: int) -> dict[str, Any]:
    workload = Workload()
    for _ in range(12):
        workload.train_step()
    size_bytes = workload.size_bytes()
    print(f"{workload.name}: {size_bytes / 1e9:.2f} GB in {len(workload.tensors()):,} tensors")
    print("\n| | Lost per save, ms | Durable after, s | Cold restore, s |\n|---|---|---|---|")
    ours = {}
    for part, kind in SAVERS.items():
        if part in parts:
            ours[part] = measure_stillframe(workload, kind, directory, rounds)
            tables.print_rows(ours[part]["rows"])
    peers = tables.print_rows(
        measure_peers(workload, directory, min(rounds, 3)) if "peers" in parts else []
    )
    for result in ours.values():
        tables.print_ratios(result, size_bytes)
    return ours | {"peers": peers}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument(
        "--directory", type=Path, default=Path("build"), help="on the drive to test"
    )
    parser.add_argument("--rounds", type=int, default=9, help="warm saves to take the median of")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    options = parser.parse_args()

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{gpu}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}", flush=True)
    options.directory.mkdir(parents=True, exist_ok=True)
    samples: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.directory) as name:
        directory = Path(name)
        if {*SAVERS, "peers"} & set(options.parts):
            samples |= _measure_training(directory, options.parts, options.rounds)
        if "host" in options.parts:
            samples["host"] = measure_host(directory, min(options.rounds, 5))
            print("\n| Host tensors | Seconds |\n|---|---|")
            for way, times in samples["host"].items():
                print(f"| {way} | {tables.cell(times, 1, 3)} |", flush=True)
        if "clients" in options.parts:
            samples["clients"] = measure_clients(directory, min(options.rounds, 3))
            tables.print_clients(samples["clients"])
        if "drives" in options.parts and os.geteuid() != 0:
            print("\nThe part `drives` is left out: it needs root, for loop devices and links.")
        elif "drives" in options.parts:
            rounds = min(options.rounds, 5)
            samples["raw"] = measure_raw(directory, rounds)
            tables.print_rates("One block device", samples["raw"])
            samples["members"] = measure_members(directory, min(rounds, 3))
            tables.print_rates("Servers on links of 50 MB/s", samples["members"])
        gc.collect()
        torch.cuda.empty_cache()
        if "recovery" in options.parts:
            samples["recovery"] = measure_recovery(directory)
            tables.print_recovery(samples["recovery"])
        if "trainer" in options.parts:
            print("\n| Under Trainer | Lost per save, ms | Durable after, s | |\n|---|---|---|---|")
            samples["trainer"] = tables.print_rows(measure_trainer(directory, options.rounds))
        if "lightning" in options.parts:
            gc.collect()
            torch.cuda.empty_cache()
            print("\n| Under Lightning | Lost per save, ms | Durable after, s | |")
            print("|---|---|---|---|")
            samples["lightning"] = tables.print_rows(measure_lightning(directory, options.rounds))
        if "codec" in options.parts:
            samples["codec"] = tables.print_codec(measure_codec(directory, min(options.rounds, 5)))
        if "lora" in options.parts:
            samples["lora"] = measure_lora(directory)
            tables.print_lora(samples["lora"])
        if "schedule" in options.parts and os.geteuid() != 0:
            print("\nThe part `schedule` is left out: it needs root, for its link.")
        elif "schedule" in options.parts:
            samples["schedule"] = measure_schedule(directory, options.directory / "schedule.png")
            tables.print_phases(samples["schedule"])
        if options.json:
            options.json.write_text(json.dumps(samples, default=dataclasses.asdict, indent=1))
        if "resume" in options.parts:
            print("\n" + kill_and_resume(directory))


if __name__ == "__main__":
    main()
