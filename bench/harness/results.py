"""What the parts have found, in this run and in earlier ones."""

import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.parts import GROUPS, PARTS


@dataclass
class Result:
    part: str
    workload: str | None
    setting: str  # the machine and the workload's size: results compare only within one
    boot: str
    started: float
    seconds: float
    found: Any
    failure: str | None


class Results:
    def __init__(self, paths: list[Path]) -> None:
        self.all: list[Result] = []
        for path in paths:
            for fields in json.loads(path.read_text()):
                self.add(Result(**fields))

    def add(self, result: Result) -> None:
        """The newest of a part and setting stays, but a failure never replaces a success."""
        key = result.part, result.setting
        rivals = [result, *(it for it in self.all if (it.part, it.setting) == key)]
        self.all = [it for it in self.all if it not in rivals]
        self.all.append(max(rivals, key=lambda it: (not it.failure, bool(it.found), it.started)))

    def found_in(self, setting: str) -> dict[str, Any]:
        """By part, in the order of the table."""
        found = {it.part: it.found for it in self.all if it.setting == setting and it.found}
        return {part: found[part] for part in PARTS if part in found}

    def print(self) -> None:
        for setting in sorted({it.setting for it in self.all}):
            print(f"\n## {setting}")
            found = self.found_in(setting)
            for show, parts in itertools.groupby(found, lambda part: PARTS[part].show):
                show(*(found[part] for part in parts))
            results = [it for it in self.all if it.setting == setting]
            for it in results:
                if it.failure:
                    outcome = "ended early" if it.found else "did not run"
                    print(f"\n`{it.part}` {outcome}: {it.failure}")
            if len({it.boot for it in results if it.found}) > 1:
                print("\nThese come from more than one machine, or boot.")

    def plot(self, workload: str, path: Path) -> None:
        from bench.harness.plot import draw

        for result in sorted(self.all, key=lambda it: -it.started):
            found = self.found_in(result.setting)
            rows = [
                found[part]["warm"] for part in ("stillframe", *GROUPS["peers"]) if part in found
            ]
            if result.workload == workload and any(row["durable"] for row in rows):
                return draw(rows, result.setting, path)
        sys.exit(f"nothing to plot: no saver has been measured on the {workload} workload")
