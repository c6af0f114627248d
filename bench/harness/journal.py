"""What the processes of a job that is being killed tell the benchmark, through one file."""

import json
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "log"
        self._file = self._path.open("a", buffering=1)

    def record(self, **facts: Any) -> None:
        self._file.write(json.dumps(facts | {"time": time.monotonic()}) + "\n")

    def read(self, key: str = "time") -> list[dict[str, Any]]:
        """The records that have that key."""
        *whole_lines, _ = self._path.read_text().split("\n")
        return [record for record in map(json.loads, whole_lines) if key in record]


def await_job(found: Callable[[], Any], processes: Iterable[subprocess.Popen]) -> Any:
    while True:
        statuses = [process.poll() for process in processes]
        if result := found():
            return result
        if any(status is not None for status in statuses):
            raise RuntimeError(f"the job ended with status {statuses}")
        time.sleep(0.05)
