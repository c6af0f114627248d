import argparse
import dataclasses
import gc
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .codec import Timing, measure_codec
from .drives import measure_members, measure_raw
from .host import measure_host
from .lightning import measure_lightning
from .lora import KEEP, Sizes, measure_lora
from .recovery import measure_recovery
from .resume import kill_and_resume
from .savers import Stillframe, StillframeCompressed, StillframeServer
from .schedule import Phase, measure_schedule
from .server import measure_clients
from .trainer import measure_trainer
from .training import Row, measure_peers, measure_stillframe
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


def _cell(values: list[float], scale: float, digits: int) -> str:
    if not values:
        return ""
    middle, low, high = (
        f"{v * scale:,.{digits}f}" for v in (median(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def _print_rows(rows: Iterable[Row]) -> list[Row]:
    printed = []
    for row in rows:
        cells = _cell(row.lost, 1000, 1), _cell(row.durable, 1, 2), _cell(row.restore, 1, 2)
        print("|", " | ".join((row.name, *cells)), "|", flush=True)
        printed.append(row)
    return printed


def _print_ratios(ours: dict[str, Any], size_bytes: int) -> None:
    warm, _, raw = ours["rows"]
    print(
        f"\n{warm.name}: durable in {median(warm.durable) / median(raw.durable):.2f} x the "
        f"disk's time; restored in {median(warm.restore) / median(raw.restore):.2f} x.\n"
        f"Host memory: {ours['host_bytes'] / 1e6:,.0f} MB, {ours['host_bytes'] / size_bytes:.3f} x "
        f"the state. GPU memory: {ours['gpu_bytes'] / 1e6:,.0f} MB held, of which the spare is "
        f"{ours['stats']['spare_bytes'] / 1e6:,.0f} MB; the spare's peak was "
        f"{ours['stats']['spare_peak_bytes'] / 1e6:,.0f} MB. I/O: {ours['stats']['io']}."
    )


def _print_clients(results: dict[str, dict[str, list[float]]]) -> None:
    print(
        "\n| Clients over TCP | Save, GB/s | Restore, GB/s | Server's peak, MB |\n|---|---|---|---|"
    )
    for way, found in results.items():
        rates = (_cell(found[key], 1e-9, 2) for key in ("save", "restore"))
        print(f"| {way} | {' | '.join(rates)} | {max(found['memory']) / 1e6:,.0f} |", flush=True)


def _print_rates(title: str, results: dict[str, list[tuple[float, float]]]) -> None:
    print(f"\n| {title} | Write, MB/s | Read, MB/s |\n|---|---|---|")
    for way, rates in results.items():
        cells = (_cell(list(column), 1e-6, 1) for column in zip(*rates, strict=True))
        print(f"| {way} | {' | '.join(cells)} |", flush=True)


def _print_recovery(found: dict[str, list[float]]) -> None:
    print("\n| With a memory snapshot at every step | |\n|---|---|")
    print(f"| Lost per step, ms | {_cell(found['cost'], 1000, 1)} |")
    print(f"| Throughput lost, % | {_cell(found['share'], 100, 2)} |")
    print(f"| Finished steps lost to kill -9 | {_cell(found['lost'], 1, 0)} |")
    print(f"| restore() from memory, s | {_cell(found['restore'], 1, 2)} |", flush=True)


def _print_codec(timings: Iterable[Timing]) -> list[Timing]:
    print(
        "\n| Data | Codec | Size | Pack, GB/s a core | Unpack, GB/s a core |\n|---|---|---|---|---|"
    )
    printed = []
    for found in timings:
        rates = " | ".join(_cell(rate, 1e-9, 2) for rate in (found.pack, found.unpack))
        print(f"| {found.data} | {found.codec} | {found.ratio:.3f} | {rates} |", flush=True)
        printed.append(found)
    return printed


def _print_lora(sizes: Sizes) -> None:
    ratios = [added / changed for added, changed in zip(sizes.added, sizes.changed, strict=True)]
    besides = sizes.retained - sum(sizes.changed[-KEEP:])
    print(f"\n| LoRA, with {sizes.frozen / 1e6:.0f} MB frozen | |\n|---|---|")
    print(f"| Changed by a step, MB | {_cell(sizes.changed, 1e-6, 2)} |")
    print(f"| Added by each snapshot past the second, x that | {_cell(ratios, 1, 3)} |")
    print(f"| {KEEP} snapshots less their changes, x the frozen | {besides / sizes.frozen:.3f} |")
    print(f"| Durable after, s: the first two | {_cell(sizes.seconds[:2], 1, 3)} |")
    print(f"| The rest | {_cell(sizes.seconds[2:], 1, 3)} |", flush=True)


def _print_phases(phases: list[Phase]) -> None:
    print("\n| The link | Snapshots | Interval, s | In step(), % | Lost, % | Longest call, ms |")
    print("|---|---|---|---|---|---|")
    for it in phases:
        print(
            f"| {it.name} | {it.snapshots} | {it.interval:.1f} ({it.reason}) "
            f"| {it.in_calls * 100:.2f} | {it.lost * 100:.2f} | {it.longest_call * 1000:.0f} |"
        )
    print(f"Training waited for the store for {sum(it.stalled_seconds for it in phases):.2f} s.")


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
            _print_rows(ours[part]["rows"])
    peers = _print_rows(
        measure_peers(workload, directory, min(rounds, 3)) if "peers" in parts else []
    )
    for result in ours.values():
        _print_ratios(result, size_bytes)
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
                print(f"| {way} | {_cell(times, 1, 3)} |", flush=True)
        if "clients" in options.parts:
            samples["clients"] = measure_clients(directory, min(options.rounds, 3))
            _print_clients(samples["clients"])
        if "drives" in options.parts and os.geteuid() != 0:
            print("\nThe part `drives` is left out: it needs root, for loop devices and links.")
        elif "drives" in options.parts:
            rounds = min(options.rounds, 5)
            samples["raw"] = measure_raw(directory, rounds)
            _print_rates("One block device", samples["raw"])
            samples["members"] = measure_members(directory, min(rounds, 3))
            _print_rates("Servers on links of 50 MB/s", samples["members"])
        gc.collect()
        torch.cuda.empty_cache()
        if "recovery" in options.parts:
            samples["recovery"] = measure_recovery(directory)
            _print_recovery(samples["recovery"])
        if "trainer" in options.parts:
            print("\n| Under Trainer | Lost per save, ms | Durable after, s | |\n|---|---|---|---|")
            samples["trainer"] = _print_rows(measure_trainer(directory, options.rounds))
        if "lightning" in options.parts:
            gc.collect()
            torch.cuda.empty_cache()
            print("\n| Under Lightning | Lost per save, ms | Durable after, s | |")
            print("|---|---|---|---|")
            samples["lightning"] = _print_rows(measure_lightning(directory, options.rounds))
        if "codec" in options.parts:
            samples["codec"] = _print_codec(measure_codec(directory, min(options.rounds, 5)))
        if "lora" in options.parts:
            samples["lora"] = measure_lora(directory)
            _print_lora(samples["lora"])
        if "schedule" in options.parts and os.geteuid() != 0:
            print("\nThe part `schedule` is left out: it needs root, for its link.")
        elif "schedule" in options.parts:
            samples["schedule"] = measure_schedule(directory, options.directory / "schedule.png")
            _print_phases(samples["schedule"])
        if options.json:
            options.json.write_text(json.dumps(samples, default=dataclasses.asdict, indent=1))
        if "resume" in options.parts:
            print("\n" + kill_and_resume(directory))


if __name__ == "__main__":
    main()
