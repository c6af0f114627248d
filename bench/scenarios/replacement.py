"""What copies to the next machine cost under FSDP2, and what they save when one is replaced."""

import contextlib
import itertools
import shutil
import subprocess
from statistics import mean
from typing import Any

import psutil

from bench.harness import links
from bench.harness.journal import Journal, await_job
from bench.harness.machines import free_port, start_machine
from bench.harness.options import Options
from bench.harness.progress import note
from bench.scenarios import replacement_job

# The images and the copies take their memory during these.
WARM_UP_STEPS = 7
# In Gbit/s. Loopback as it is goes from one core's cache to another's, faster than most networks.
LINKS = (25, None)
EACH_STEP, NO_COPIES = "--memory-every=1", "--no-peer-copies"


def _kill(supervisor: subprocess.Popen) -> None:
    if supervisor.poll() is not None:
        return
    family = psutil.Process(supervisor.pid).children(recursive=True)
    supervisor.kill()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    supervisor.wait()
    psutil.wait_procs(family, timeout=10)


class _Job:
    def __init__(self, options: Options, flags: list[str]) -> None:
        self.directory, self.port, self.flags = options.directory / "job", free_port(), flags
        self.directory.mkdir()
        self.words = ["-m", replacement_job.__name__, self.directory, options.shape.to_argument()]
        self.journal = Journal(self.directory)
        self.machines = [start_machine(node, self.port, flags, self.words) for node in range(2)]

    def told(self, key: str) -> list[dict[str, Any]]:
        """By the rank whose machine gets replaced."""
        return [record for record in self.journal.read(key) if record["rank"] == 1]

    def await_told(self, key: str, count: int) -> list[dict[str, Any]]:
        return await_job(
            lambda: len(self.told(key)) >= count and self.told(key)[:count], self.machines
        )

    def replace_machine(self, gbits: int | None) -> dict[str, Any]:
        """Once the job has made a step, and has protected one if it makes copies."""

        def is_ready() -> bool:
            latest = self.journal.read()[-1]
            return "step" in latest and (NO_COPIES in self.flags or bool(latest["protected"]))

        await_job(is_ready, self.machines)
        _kill(self.machines[1])
        earlier, last = len(self.told("resumed")), self.told("step")[-1]["step"]
        with links.loopback_at(gbits):
            self.machines[1] = start_machine(1, self.port, self.flags, self.words)
            resumed = self.await_told("resumed", earlier + 1)[-1]
        made = [
            record["bits"] for record in self.told("step") if record["step"] == resumed["resumed"]
        ]
        if resumed["bits"] not in made or resumed["source"] != (
            "store" if NO_COPIES in self.flags else "peer"
        ):
            raise RuntimeError(
                f"step {resumed['resumed']} came back wrong, from {resumed['source']}"
            )
        return resumed | {"lost_steps": last - resumed["resumed"]}

    def close(self) -> None:
        for machine in self.machines:
            _kill(machine)
        shutil.rmtree(self.directory)


def _time_steps(job: _Job, name: str, count: int) -> dict[str, Any]:
    steps = job.await_told("step", WARM_UP_STEPS + count + 1)[WARM_UP_STEPS:]
    times = [after["time"] - before["time"] for before, after in itertools.pairwise(steps)]
    copies = len({step["protected"] for step in steps}) - 1
    note(f"{name}: steps of {mean(times):.3f} s, and {copies} copies")
    return {"name": name, "step": times, "copies": copies, "bytes": steps[0]["bytes"]}


def _time_restores(job: _Job, name: str, count: int, gbits: int | None = None) -> dict[str, Any]:
    replaced = [job.replace_machine(gbits) for _ in range(count)]
    row = {key: [found[key] for found in replaced] for key in ("seconds", "reading", "lost_steps")}
    note(f"{name}: {row}")
    return row | {"name": name}


def measure_replacement(options: Options) -> dict[str, Any]:
    links.enter_own_network()
    with contextlib.closing(_Job(options, [EACH_STEP, NO_COPIES])) as job:
        steps = [_time_steps(job, "An image at each step, and no copies", options.rounds)]
        restores = [_time_restores(job, "From the disk", options.restores)]
    with contextlib.closing(_Job(options, [EACH_STEP])) as job:
        steps.append(_time_steps(job, "An image and a copy at each step", options.rounds))
        for gbits in LINKS:
            name = f"From a peer, at {gbits} Gbit/s" if gbits else "From a peer, on bare loopback"
            restores.append(_time_restores(job, name, options.restores, gbits))
    with contextlib.closing(_Job(options, [])) as job:
        steps.append(_time_steps(job, "Default settings", options.rounds))
    for row, gbits in zip(restores[1:], LINKS, strict=True):
        with links.loopback_at(gbits):
            row["link"] = [links.loopback_seconds(steps[0]["bytes"]) for _ in range(3)]
    return {"steps": steps, "restores": restores}
