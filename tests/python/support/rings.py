"""A job of tests/rigs/rank.c on several machines, which starts and restarts in milliseconds."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from campaign_log import ask_to_end, first_of_each_rank, records_in
from machines import Machine, lose
from serving import eventually
from settings import ROOT

BUILDS = ROOT / "build"
EACH_STEP = "--memory-every=1"
# It reads the machine's ranks anew at each start, so that a test can renumber them.
# It ignores SIGINT, as torchrun does while it waits for a machine.
LAUNCHER = """
trap '' INT
read total ranks < "ranks-$1"
for rank in $ranks; do "$0" "$rank" "$total" & pids="$pids $!"; done
for pid in $pids; do wait "$pid" || exit; done
"""


def memory_of(pid, name):
    """The paths of a process's memfds of that name."""
    paths = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            paths += [path] * os.readlink(path).startswith(f"/memfd:{name} ")
    return paths


def held_bytes(pid, name):
    return sum(path.stat().st_blocks * 512 for path in memory_of(pid, name))


class Ring:
    def __init__(self, directory, layout, options=(), *, build="plain", hosts=(), **settings):
        """`layout` has each machine's ranks, and `hosts` any further arguments for its Machine."""
        self.directory, self.command, self.seen = directory, BUILDS / build / "stillframe", 0
        self.location = settings.get("location", directory / "run")
        self.lay_out(layout)
        variables = {f"RIG_{name.upper()}": str(value) for name, value in settings.items()}
        words = [*options, "sh", "-c", LAUNCHER, BUILDS / build / "tests/rank"]
        self.machines = [
            Machine(
                directory / f"log-{n}",
                [*words, n],
                command=self.command,
                **variables | (hosts[n] if hosts else {}),
            )
            for n in range(len(layout))
        ]

    def lay_out(self, layout):
        self.ranks = sum(map(len, layout))
        for n, ranks in enumerate(layout):
            (self.directory / f"ranks-{n}").write_text(
                " ".join(map(str, [self.ranks, *ranks])) + "\n"
            )

    def records(self, key, run=0):
        return [r for r in records_in(self.directory)[self.seen :] if key in r and r["run"] == run]

    def mark(self):
        """From here on, only later records count."""
        self.seen = len(records_in(self.directory))

    def forget(self):
        """Empties the logs, which are read whole at every look. Returns the last step in them."""
        last = max((record.get("step", 0) for record in records_in(self.directory)), default=0)
        self._check_logs()
        for log in (self.directory / "log", *(machine.log for machine in self.machines)):
            with open(log, "a") as emptied, open(f"{log}.old", "a") as old:
                old.write(log.read_text(errors="replace"))
                emptied.truncate(0)
        self.seen = 0
        return last

    def await_all(self, key, condition=lambda record: True, run=0):
        """The first such record of each rank."""

        def found():
            for machine in self.machines:
                assert machine.process.poll() in (None, -signal.SIGKILL), machine.text()
            return first_of_each_rank(self.records(key, run), self.ranks, condition)

        return eventually(found)

    def await_protection(self, after=10, run=0):
        return self.await_all("step", lambda record: record["protected"] > after, run)

    def lose(self, *victims):
        lost = [self.machines[n] for n in victims]
        others = [m for m in self.machines if m not in lost and m.process.poll() is None]
        lose(lost, others)
        self.mark()

    def replace(self, *victims):
        """Returns the step that all have resumed from, and where that was."""
        for n in victims:
            self.machines[n].start()
        return self.resumption()

    def resumption(self, run=0):
        records = self.await_all("resumed", run=run)
        (step,) = {record["resumed"] for record in records}
        return step, max(record["from"] for record in records)

    def finish(self):
        self.await_all("step")
        ask_to_end(self.directory, self.records("step")[-1]["step"] + 40)
        for machine in self.machines:
            if machine.process.poll() != -signal.SIGKILL:
                machine.ends_with(0)
        self.stillframe("verify")

    def stillframe(self, command):
        words = [self.command, command, self.location, "--json"]
        return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)

    def stored_steps(self):
        return [snapshot["step"] for snapshot in self.stillframe("ls")]

    def close(self):
        for machine in self.machines:
            machine.kill()
        self._check_logs()

    def _check_logs(self):
        for machine in self.machines:
            assert "WRONG BYTES" not in machine.text() and "Sanitizer" not in machine.text(), (
                machine.text()
            )
