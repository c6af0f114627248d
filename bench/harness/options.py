from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness.shapes import Shape


@dataclass
class Options:
    """What a part is given. `python -m bench --help` explains those that it shares."""

    directory: Path  # empty, and removed afterwards
    rounds: int
    restores: int
    shape: Shape | None  # for a part that trains
    earlier: dict[str, Any]  # what other parts have found with that shape, by their names
    interval: int | None
    kills: int
    uptime: float | None
    seed: int
