"""The benchmark's results, as Markdown."""

from collections.abc import Iterable
from statistics import median
from typing import Any

from .codec import Timing
from .lora import KEEP, Sizes
from .schedule import Phase
from .training import Row


def cell(values: list[float], scale: float, digits: int) -> str:
    if not values:
        return ""
    middle, low, high = (
        f"{v * scale:,.{digits}f}" for v in (median(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def print_rows(rows: Iterable[Row]) -> list[Row]:
    printed = []
    for row in rows:
        cells = cell(row.lost, 1000, 1), cell(row.durable, 1, 2), cell(row.restore, 1, 2)
        print("|", " | ".join((row.name, *cells)), "|", flush=True)
        printed.append(row)
    return printed


def print_ratios(ours: dict[str, Any], size_bytes: int) -> None:
    warm, _, raw = ours["rows"]
    print(
        f"\n{warm.name}: durable in {median(warm.durable) / median(raw.durable):.2f} x the "
        f"disk's time; restored in {median(warm.restore) / median(raw.restore):.2f} x.\n"
        f"Host memory: {ours['host_bytes'] / 1e6:,.0f} MB, {ours['host_bytes'] / size_bytes:.3f} x "
        f"the state. GPU memory: {ours['gpu_bytes'] / 1e6:,.0f} MB held, of which the spare is "
        f"{ours['stats']['spare_bytes'] / 1e6:,.0f} MB; the spare's peak was "
        f"{ours['stats']['spare_peak_bytes'] / 1e6:,.0f} MB. I/O: {ours['stats']['io']}."
    )


def print_clients(results: dict[str, dict[str, list[float]]]) -> None:
    print(
        "\n| Clients over TCP | Save, GB/s | Restore, GB/s | Server's peak, MB |\n|---|---|---|---|"
    )
    for way, found in results.items():
        rates = (cell(found[key], 1e-9, 2) for key in ("save", "restore"))
        print(f"| {way} | {' | '.join(rates)} | {max(found['memory']) / 1e6:,.0f} |", flush=True)


def print_rates(title: str, results: dict[str, list[tuple[float, float]]]) -> None:
    print(f"\n| {title} | Write, MB/s | Read, MB/s |\n|---|---|---|")
    for way, rates in results.items():
        cells = (cell(list(column), 1e-6, 1) for column in zip(*rates, strict=True))
        print(f"| {way} | {' | '.join(cells)} |", flush=True)


def print_recovery(found: dict[str, list[float]]) -> None:
    print("\n| With a memory snapshot at every step | |\n|---|---|")
    print(f"| Lost per step, ms | {cell(found['cost'], 1000, 1)} |")
    print(f"| Throughput lost, % | {cell(found['share'], 100, 2)} |")
    print(f"| Finished steps lost to kill -9 | {cell(found['lost'], 1, 0)} |")
    print(f"| restore() from memory, s | {cell(found['restore'], 1, 2)} |", flush=True)


def print_codec(timings: Iterable[Timing]) -> list[Timing]:
    print(
        "\n| Data | Codec | Size | Pack, GB/s a core | Unpack, GB/s a core |\n|---|---|---|---|---|"
    )
    printed = []
    for found in timings:
        rates = " | ".join(cell(rate, 1e-9, 2) for rate in (found.pack, found.unpack))
        print(f"| {found.data} | {found.codec} | {found.ratio:.3f} | {rates} |", flush=True)
        printed.append(found)
    return printed


def print_lora(sizes: Sizes) -> None:
    ratios = [added / changed for added, changed in zip(sizes.added, sizes.changed, strict=True)]
    besides = sizes.retained - sum(sizes.changed[-KEEP:])
    print(f"\n| LoRA, with {sizes.frozen / 1e6:.0f} MB frozen | |\n|---|---|")
    print(f"| Changed by a step, MB | {cell(sizes.changed, 1e-6, 2)} |")
    print(f"| Added by each snapshot past the second, x that | {cell(ratios, 1, 3)} |")
    print(f"| {KEEP} snapshots less their changes, x the frozen | {besides / sizes.frozen:.3f} |")
    print(f"| Durable after, s: the first two | {cell(sizes.seconds[:2], 1, 3)} |")
    print(f"| The rest | {cell(sizes.seconds[2:], 1, 3)} |", flush=True)


def print_phases(phases: list[Phase]) -> None:
    print("\n| The link | Snapshots | Interval, s | In step(), % | Lost, % | Longest call, ms |")
    print("|---|---|---|---|---|---|")
    for it in phases:
        print(
            f"| {it.name} | {it.snapshots} | {it.interval:.1f} ({it.reason}) "
            f"| {it.in_calls * 100:.2f} | {it.lost * 100:.2f} | {it.longest_call * 1000:.0f} |"
        )
    print(f"Training waited for the store for {sum(it.stalled_seconds for it in phases):.2f} s.")
