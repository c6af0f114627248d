"""Several `stillframe run`, each standing for a machine, and what they leave in their logs."""

import json
import os
import random
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from serving import eventually
from settings import COMMAND, SUPPORT

# With these, and a NCCL_HOSTID for each, NCCL takes ranks on one GPU for ranks on several hosts.
ONE_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def free_port():
    """Below those that the kernel hands out, since it lies unused between two tries."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def family_of(pid):
    """Its descendants."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(path.parent.name)] = int(path.read_text().rpartition(") ")[2].split()[1])
        except (OSError, IndexError):
            continue
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found[1:]


def standbys_of(pid):
    """Those that have made their imports."""

    def is_ready(member):
        try:
            return Path(f"/proc/{member}/comm").read_text() == "sf-standby\n"
        except OSError:
            return False

    return list(filter(is_ready, family_of(pid)))


class Machine:
    def __init__(self, log, words, *, prefix=(), cwd=None, command=None, **variables):
        self.log, self.cwd = Path(log), cwd or Path(log).parent
        self.command = [
            *prefix,
            "env",
            "--default-signal",
            command or COMMAND,
            "run",
            "--json",
            *map(str, words),
        ]
        inherited = {k: v for k, v in os.environ.items() if k != "SLURM_JOB_ID"}
        path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
        self.environment = inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                env=self.environment,
                cwd=self.cwd,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def text(self):
        return self.log.read_text(errors="replace")

    def events(self, *kinds):
        """The job may have left a line unfinished before one."""
        rows = (
            row[row.index('{"event"') :]
            for row in self.text().split("\n")[:-1]
            if '{"event"' in row
        )
        return [event for event in map(json.loads, rows) if not kinds or event["event"] in kinds]

    def await_event(self, kind):
        return eventually(lambda: self.events(kind))[0]

    def ends_with(self, status):
        assert self.process.wait(300) == status, self.text()[-6000:]
        return self


def _kill_at_once(machines):
    """Every process stops first, so that none acts on another's death."""
    pids = [pid for m in machines for pid in (m.process.pid, *family_of(m.process.pid))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    for machine in machines:
        machine.process.wait()


def lose(lost, others):
    """Returns once each of the others has noticed."""
    before = [len(machine.events("failed")) for machine in others]
    _kill_at_once(lost)
    eventually(
        lambda: all(len(m.events("failed")) > n for m, n in zip(others, before, strict=True))
    )
