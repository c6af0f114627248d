"""The benchmark's results, as Markdown."""

from statistics import median
from types import SimpleNamespace
from typing import Any


def cell(values: list[float], scale: float, digits: int) -> str:
    if not values:
        return ""
    middle, low, high = (
        f"{v * scale:,.{digits}f}" for v in (median(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def print_rows(rows: list[dict[str, Any]]) -> None:
    print("\n| | Lost per save, ms | Durable after, s | Cold restore, s |\n|---|---|---|---|")
    for row in rows:
        cells = cell(row["lost"], 1000, 1), cell(row["durable"], 1, 2), cell(row["restore"], 1, 2)
        print("|", " | ".join((row["name"], *cells)), "|")


def print_saver(found: dict[str, Any]) -> None:
    print_rows(found["rows"])


def print_host(results: dict[str, list[float]]) -> None:
    print("\n| Host tensors | Seconds |\n|---|---|")
    for way, times in results.items():
        print(f"| {way} | {cell(times, 1, 3)} |")


def print_clients(results: dict[str, dict[str, list[float]]]) -> None:
    print(
        "\n| Clients over TCP | Save, GB/s | Restore, GB/s | Server's peak, MB |\n|---|---|---|---|"
    )
    for way, found in results.items():
        rates = (cell(found[key], 1e-9, 2) for key in ("save", "restore"))
        print(f"| {way} | {' | '.join(rates)} | {max(found['memory']) / 1e6:,.0f} |")


def print_drives(tables: dict[str, dict[str, list[list[float]]]]) -> None:
    for title, results in tables.items():
        print(f"\n| {title} | Write, MB/s | Read, MB/s |\n|---|---|---|")
        for way, rates in results.items():
            cells = (cell(list(column), 1e-6, 1) for column in zip(*rates, strict=True))
            print(f"| {way} | {' | '.join(cells)} |")


def print_recovery(found: dict[str, list[float]]) -> None:
    print("\n| With a memory snapshot at every step | |\n|---|---|")
    print(f"| Lost per step, ms | {cell(found['cost'], 1000, 1)} |")
    print(f"| Throughput lost, % | {cell(found['share'], 100, 2)} |")
    print(f"| Finished steps lost to kill -9 | {cell(found['lost'], 1, 0)} |")
    print(f"| restore() from memory, s | {cell(found['restore'], 1, 2)} |")


def print_codec(timings: list[dict[str, Any]]) -> None:
    print(
        "\n| Data | Codec | Size | Pack, GB/s a core | Unpack, GB/s a core |\n|---|---|---|---|---|"
    )
    for found in timings:
        rates = " | ".join(cell(found[way], 1e-9, 2) for way in ("pack", "unpack"))
        print(f"| {found['data']} | {found['codec']} | {found['ratio']:.3f} | {rates} |")


def print_lora(found: dict[str, Any]) -> None:
    sizes = SimpleNamespace(**found)
    ratios = [added / changed for added, changed in zip(sizes.added, sizes.changed, strict=True)]
    besides = (sizes.retained - sum(sizes.changed[-sizes.keep :])) / sizes.frozen
    print(f"\n| LoRA, with {sizes.frozen / 1e6:.0f} MB frozen | |\n|---|---|")
    print(f"| Changed by a step, MB | {cell(sizes.changed, 1e-6, 2)} |")
    print(f"| Added by each snapshot past the second, x that | {cell(ratios, 1, 3)} |")
    print(f"| {sizes.keep} snapshots less their changes, x the frozen | {besides:.3f} |")
    print(f"| Durable after, s: the first two | {cell(sizes.seconds[:2], 1, 3)} |")
    print(f"| The rest | {cell(sizes.seconds[2:], 1, 3)} |")


def print_phases(found: list[dict[str, Any]]) -> None:
    phases = [SimpleNamespace(**phase) for phase in found]
    print("\n| The link | Snapshots | Interval, s | In step(), % | Lost, % | Longest call, ms |")
    print("|---|---|---|---|---|---|")
    for it in phases:
        print(
            f"| {it.name} | {it.snapshots} | {it.interval:.1f} ({it.reason}) "
            f"| {it.in_calls * 100:.2f} | {it.lost * 100:.2f} | {it.longest_call * 1000:.0f} |"
        )
    print(f"Training waited for the store for {sum(it.stalled_seconds for it in phases):.2f} s.")
