"""Builds the benchmark's C programs."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_driver(name: str, directory: Path) -> Path:
    """A machine that cannot build them can be given a folder of them, in BENCH_DRIVERS."""
    if built := os.environ.get("BENCH_DRIVERS"):
        return Path(built, name)
    build = directory / "build"
    for arguments in (("-S", ROOT, "-B", build), ("--build", build, "-j2", "-t", name)):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return build / name
