"""The benchmark's results, as Markdown."""

from collections.abc import Callable
from statistics import harmonic_mean, mean, median
from types import SimpleNamespace
from typing import Any

Row = dict[str, Any]
# A heading, the key in a row, the scale, and the digits.
COSTS = (
    ("Lost per save, ms", "lost", 1000, 1),
    ("Durable after, s", "durable", 1, 2),
    ("Cold restore, s", "restore", 1, 2),
    ("Reading and checking, s", "reading", 1, 2),
)
RESOURCES = (
    ("In the call, ms", "call", 1000, 1),
    ("In the next step, ms", "next_step", 1000, 1),
    ("In each later step, ms", "later_step", 1000, 2),
    ("CPU per save, s", "cpu", 1, 1),
    ("Host memory, GB", "host_bytes", 1e-9, 2),
    ("GPU memory, MB", "gpu_bytes", 1e-6, 0),
)


def cell(values: list[float] | None, scale: float, digits: int, average: Callable = median) -> str:
    if not values:
        return ""
    middle, low, high = (
        f"{v * scale:,.{digits}f}" for v in (average(values), min(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def _print_table(headings: list[str], lines: list[list[str]]) -> None:
    if lines:
        print(f"\n| | {' | '.join(headings)} |\n|---{'|---' * len(headings)}|")
    for line in lines:
        print(f"| {' | '.join(line)} |")


def _print_rows(columns: tuple[tuple[str, str, float, int], ...], rows: list[Row]) -> None:
    columns = tuple(column for column in columns if any(row.get(column[1]) for row in rows))
    lines = [[row["name"], *(cell(row.get(key), *how) for _, key, *how in columns)] for row in rows]
    _print_table([heading for heading, *_ in columns], lines)


def print_savers(*savers: dict[str, Any]) -> None:
    rows = [found["warm"] for found in savers]
    own = [found for found in savers if "disk" in found or "floor" in found]
    besides = ("floor", "first", "disk", "same_files")
    _print_rows(COSTS, rows + [ours[key] for ours in own for key in besides if key in ours])
    _print_rows(RESOURCES, rows + [ours["floor"] for ours in own if "floor" in ours])
    _print_table(
        ["Time spent training, %", "Interval, steps", "A quiet step, ms", "With no saver, ms"],
        [
            [
                row["name"],
                cell(row["share"], 100, 2, harmonic_mean),  # that of the whole run
                str(row["interval"] or ""),
                cell(row["step"], 1000, 1),
                cell(row["plain_step"], 1000, 1),
            ]
            for row in rows
        ],
    )
    for ours in (ours for ours in own if ours.get("floor", {}).get("lost")):
        ratio = median(ours["warm"]["lost"]) / median(ours["floor"]["lost"])
        print(f"\n{ours['warm']['name']}: it lost {ratio:.2f} x the floor.")
    for ours in (ours for ours in own if ours.get("disk", {}).get("restore")):
        write, read = (
            median(ours["warm"][key]) / median(ours["disk"][key]) for key in ("durable", "restore")
        )
        print(
            f"\n{ours['warm']['name']}: durable in {write:.2f} x the disk's time, and restored in "
            f"{read:.2f} x. It held a spare of {ours['stats']['spare_bytes'] / 1e6:,.0f} MB. "
            f"I/O: {ours['stats']['io']}."
        )


def print_frameworks(*frameworks: list[Row]) -> None:
    columns = (*COSTS, *RESOURCES[:2], ("A quiet step, ms", "step", 1000, 1))
    _print_rows(columns, [row for rows in frameworks for row in rows if row["lost"]])


def print_kills(*jobs: dict[str, Any]) -> None:
    undisturbed = next(filter(None, (job.get("undisturbed") for job in jobs)), None)
    _print_table(
        [
            "Useful steps an hour",
            "Of a job never killed",
            "Steps lost to a kill",
            "Restored after, s",
            "Next step finished, s",
            "Saves every, s",
            "Uptime, s",
        ],
        [
            [
                job["name"],
                f"{job['steps_per_hour']:,.0f}",
                f"{job['steps_per_hour'] / undisturbed:.1%}" if undisturbed else "",
                cell(job["lost_steps"], 1, 0),
                cell(job["restarts"], 1, 1),
                cell(job["next_steps"], 1, 2),
                f"{job['interval']:.1f}" if job["interval"] else "auto",
                ", ".join(f"{seconds:.0f}" for seconds in job["uptimes"]),
            ]
            for job in jobs
        ],
    )


def print_restarts(*parts: dict[str, list[Row]]) -> None:
    columns = (
        ("From kill -9 to the next finished step, s", "step", 1, 2),
        ("The script starts at", "script", 1, 2),
        ("The model is built at", "built", 1, 2),
        ("It is restored at", "resumed", 1, 2),
    )
    _print_rows(columns, [row for part in parts for row in part["rows"]])


def print_replacement(found: dict[str, list[Row]]) -> None:
    steps, restores = found["steps"], found["restores"]
    for row in restores[1:]:
        row["ratio"] = [seconds / median(row["link"]) for seconds in row["seconds"]]
    columns = (
        (f"{steps[0]['bytes'] / 1e9:.2f} GB are back after, s", "seconds", 1, 2),
        ("Reading and checking, s", "reading", 1, 2),
        ("The link alone, s", "link", 1, 2),
        ("Times the link's", "ratio", 1, 2),
        ("Steps lost", "lost_steps", 1, 0),
    )
    _print_rows(columns, restores)
    _print_table(
        ["Step, s", "Throughput lost", "Copies"],
        [
            [
                row["name"],
                cell(row["step"], 1, 3, mean),
                f"{1 - mean(steps[0]['step']) / mean(row['step']):.1%}",
                f"{row['copies']} in {len(row['step'])} steps",
            ]
            for row in steps
        ],
    )


def print_first(found: Row) -> None:
    columns = (
        COSTS[0],
        *RESOURCES[:2],
        ("Taken at step", "at_step", 1, 0),
        ("Lost in the steps before, ms", "preparing", 1000, 0),
        ("Opening the run, ms", "opening", 1000, 0),
    )
    _print_rows(columns, [found | {"name": "A process's first snapshot"}])


def print_idle(found: dict[str, list[float]]) -> None:
    _print_table(["ms"], [[way, cell(times, 1000, 2)] for way, times in found.items()])


def print_host(results: dict[str, list[float]]) -> None:
    print("\n| Host tensors | Seconds |\n|---|---|")
    for way, times in results.items():
        print(f"| {way} | {cell(times, 1, 3)} |")


def print_bucket(results: dict[str, Any]) -> None:
    for route, ways in results["times"].items():
        lines = [
            [way, *(cell(times[key], 1, 2) for key in ("save", "restore"))]
            for way, times in ways.items()
        ]
        _print_table([f"Save {route}, s", "Restore, s"], lines)
    for way in results["missing"]:
        print(f"\n{way} did not run: it is not installed.")
    lines = [
        [size, *(f"{found[key] / 1e6:,.0f}" for key in ("save", "restore"))]
        for size, found in results["memory"].items()
    ]
    _print_table(["Memory beyond staging in a save, MB", "In a restore, MB"], lines)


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
    print(f"| The floor, ms | {cell(found['floor'], 1000, 1)} |")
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
