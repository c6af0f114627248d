import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .parts import PARTS, Options


def _plain(value: Any) -> Any:
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else list(value)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument(
        "--directory", type=Path, default=Path("build"), help="on the drive to test"
    )
    parser.add_argument("--rounds", type=int, default=9, help="warm saves to take the median of")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    arguments = parser.parse_args()

    arguments.directory.mkdir(parents=True, exist_ok=True)
    samples = {}
    for name in arguments.parts:
        part = PARTS[name]
        if part.needs_root and os.geteuid() != 0:
            print(f"\nThe part `{name}` is left out: it needs root.")
            continue
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory) as directory:
            found = part.measure(Options(Path(directory), arguments.rounds))
            samples[name] = json.loads(json.dumps(found, default=_plain))
        part.show(samples[name])
        if arguments.json:
            arguments.json.write_text(json.dumps(samples, indent=1))


if __name__ == "__main__":
    main()
