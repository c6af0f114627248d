import argparse
import functools
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from bench.harness import shapes
from bench.harness.isolation import Isolation
from bench.harness.options import Options
from bench.harness.progress import note, write_json
from bench.harness.results import Result, Results
from bench.parts import GROUPS, PARTS, measure


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench")
    add, names = parser.add_argument, [*PARTS, *GROUPS]
    add(
        "--parts",
        nargs="*",
        choices=names,
        default=list(PARTS),
        metavar="PART",
        help=f"to run, in that order; all by default, and none only prints: {', '.join(names)}",
    )
    add("--workload", choices=shapes.KINDS, default="reference")
    add("--directory", type=Path, default=Path("build"), help="on the drive to test")
    add("--rounds", type=_count, default=9, help="warm saves; a peer gets at most --peer-rounds")
    add("--peer-rounds", type=_count, default=3)
    add("--restores", type=int, default=3, help="cold ones, and no more than the rounds")
    add(
        "--interval",
        type=int,
        help="steps between saves; by default as many as have torch.save leave 60%% for training, "
        "and 0 is quicker, but gives no share of time spent training",
    )
    add("--kills", type=_count, default=5, help="of each job")
    add("--uptime", type=float, help="mean seconds of training before a kill")
    add("--seed", type=int, default=0, help="for the moments of the kills")
    add("--limit", type=float, default=1800, help="seconds after which a part is given up")
    add("--json", type=Path, help="add every sample to this file, after each part")
    add("--merge", type=Path, nargs="+", default=[], metavar="JSON", help="start from these too")
    add("--plot", type=Path, help="draw the workload's savers into this image")
    return parser.parse_args()


def _run(names: list[str], arguments: argparse.Namespace, results: Results) -> list[str]:
    """Returns the parts that failed, and that are not optional."""
    isolation, cores = Isolation(), f"{len(os.sched_getaffinity(0))} cores"
    arguments.directory.mkdir(parents=True, exist_ok=True)
    if any(PARTS[name].trains for name in names):
        machine = isolation.prepare_for_training()
        free_bytes = shutil.disk_usage(arguments.directory).free
        shape = shapes.choose(arguments.workload, machine["gpu_bytes"], free_bytes)
        training = f"{shape}; {machine['gpu']}, {cores}, PyTorch {machine['torch']}"
        note(training)
    boot, failed = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), []
    for name in names:
        part, started = PARTS[name], time.time()
        setting = training if part.trains else cores
        if part.needs_root and os.geteuid() != 0:
            print(f"The part `{name}` is left out: it needs root.", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory) as directory:
            options = Options(
                Path(directory).absolute(),
                min(arguments.rounds, arguments.peer_rounds) if part.peer else arguments.rounds,
                arguments.restores,
                shape if part.trains else None,
                results.found_in(setting),
                *(getattr(arguments, key) for key in ("interval", "kills", "uptime", "seed")),
            )
            work = functools.partial(measure, name, options)
            found, failure = isolation.run(work, arguments.limit)
        workload, seconds = arguments.workload if part.trains else None, time.time() - started
        note(f"{name} took {seconds:.0f} s" + (f", and failed: {failure}" if failure else ""))
        results.add(Result(name, workload, setting, boot, started, seconds, found, failure))
        if arguments.json:
            write_json(arguments.json, results.all)
        if failure and not part.peer:
            failed.append(name)
    return failed


def main() -> None:
    arguments = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the snapshots are removed
    own = [arguments.json] if arguments.json and arguments.json.exists() else []
    results = Results(arguments.merge + own)
    if arguments.json:
        write_json(arguments.json, results.all)
    names = dict.fromkeys(name for word in arguments.parts for name in GROUPS.get(word, [word]))
    failed = _run(list(names), arguments, results)
    results.print()
    if arguments.plot:
        results.plot(arguments.workload, arguments.plot)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
