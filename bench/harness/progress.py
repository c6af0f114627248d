"""How a part tells what it has done so far."""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

# Every process of a run counts from the same start.
_START = float(os.environ.setdefault("BENCH_START", str(time.monotonic())))
KEPT_IN = "BENCH_KEPT_IN"


def note(text: str) -> None:
    """On stderr, so that the tables on stdout stay whole."""
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def _plain(value: Any) -> Any:
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else list(value)


def write_json(path: Path, value: Any) -> None:
    """Whole, or not at all."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps(value, default=_plain, indent=1))
    draft.replace(path)


def keep(found: Any) -> None:
    """This is the part's result, even if it then fails."""
    write_json(Path(os.environ[KEPT_IN]), found)
