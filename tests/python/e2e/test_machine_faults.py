"""A job on three machines, each a network namespace, lives through seeded faults, bit for bit.

Every hostname resolves to loopback, and so does the master's address on its own machine.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest
from campaign_log import TORCHRUN, ask_to_end, endings_in, records_in, undisturbed
from helpers import stillframe_command
from machines import Machine, family_of, standbys_of, state_of
from namespaces import network_of
from serving import eventually
from settings import LONG, SUPPORT

MACHINES = 3
FAULTS = ["kill_rank", "kill_supervisor", "kill_machine", "cut_link", "hang_at_start_up"]
# A short run makes only those that no test on loopback can.
NETWORK_FAULTS = ["kill_machine", "cut_link"]


@pytest.fixture
def network():
    with network_of(MACHINES) as made:
        yield made


class Campaign:
    def __init__(self, kind, directory, network, seed):
        self.directory, self.rng = directory, random.Random(seed)
        self.pids = []  # Only those of the last fault, since a long campaign sees pids used again.
        self.switch, hosts = network
        job = [SUPPORT / "faulty_job.py", kind, directory / "run", directory]
        self.machines = [
            Machine(
                directory / f"machine-{n}",
                [
                    "--memory-every=2",
                    TORCHRUN,
                    f"--nnodes={MACHINES}",
                    f"--node-rank={n}",
                    f"--master-addr={'192.0.2.1' if n else 'localhost'}",
                    *job,
                ],
                prefix=host.prefix,
                GLOO_SOCKET_IFNAME="eth",
                SEVERAL_MACHINES="1",
            )
            for n, host in enumerate(hosts)
        ]

    def await_progress(self):
        goal = max((r.get("step", 0) for r in records_in(self.directory)), default=0) + 8

        def ranks():
            for machine in self.machines:
                assert machine.process.poll() is None, machine.text()[-5000:]
            records = records_in(self.directory)
            latest = {
                r["rank"]: r
                for r in records
                if r.get("step", 0) >= goal and r["pid"] not in self.pids
            }
            time.sleep(0.1)
            return len(latest) == MACHINES and [latest[n]["pid"] for n in range(MACHINES)]

        self.pids = eventually(ranks, 300)
        self.victim = self.rng.randrange(MACHINES)
        # The other faults find the standbys still importing.
        if LONG and self.rng.random() < 0.3:
            eventually(
                lambda: all(len(standbys_of(m.process.pid)) == 2 for m in self.machines), 300
            )
        time.sleep(self.rng.random() / 10)

    def await_notice(self, fault):
        """Until every other machine has taken the victim for lost."""
        others = [machine for n, machine in enumerate(self.machines) if n != self.victim]
        before = [len(machine.events("waiting")) for machine in others]
        fault()
        eventually(
            lambda: all(len(m.events("waiting")) > n for m, n in zip(others, before, strict=True))
        )

    def plug(self, on):
        self.switch.ip(f"link set port{self.victim} {'master switch' if on else 'nomaster'}")

    def kill_rank(self):
        os.kill(self.pids[self.victim], signal.SIGKILL)

    def kill_supervisor(self):
        machine = self.machines[self.victim]
        family = family_of(machine.process.pid)
        self.await_notice(machine.kill)
        eventually(lambda: all(state_of(pid) in (None, "Z") for pid in family))
        machine.start()

    def kill_machine(self):
        """It goes without a word, so no connection to it is closed."""
        machine = self.machines[self.victim]

        def vanish():
            self.plug(False)
            for pid in (machine.process.pid, *family_of(machine.process.pid)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            machine.process.wait()

        self.await_notice(vanish)
        self.plug(True)
        machine.start()

    def cut_link(self):
        self.await_notice(lambda: self.plug(False))
        time.sleep(3 * self.rng.random())
        self.plug(True)

    def hang_at_start_up(self):
        """A machine knows a hang at start-up from a slow start once its job has trained there."""
        hang = self.directory / f"hang-{self.rng.randrange(MACHINES)}"
        hang.touch()
        self.kill_rank()
        eventually(lambda: not hang.exists(), 300)

    def finish(self):
        self.await_progress()
        ask_to_end(self.directory)
        for machine in self.machines:
            machine.ends_with(0)
        return endings_in(self.directory)


@pytest.mark.timeout(5000)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_job_on_three_machines_lives_through_faults_and_ends_on_the_same_bits(
    tmp_path, network, kind
):
    if kind == "fsdp" and not LONG:
        pytest.skip("fsdp on three machines runs under make test-long")
    seed = f"{kind} {os.environ.get('STILLFRAME_SEED', 0)}"
    faults = random.Random(seed).sample(FAULTS * 10, 50) if LONG else NETWORK_FAULTS
    campaign = Campaign(kind, tmp_path, network, seed)
    try:
        for fault in faults:
            campaign.await_progress()
            getattr(campaign, fault)()
        endings = campaign.finish()
    finally:
        for machine in campaign.machines:
            machine.kill()

    steps = [r["resumed"] for r in records_in(tmp_path) if "resumed" in r and r["rank"] == 0]
    assert steps[0] == 0 and 0 not in steps[1:] and len(steps) == len(faults) + 1
    stillframe_command("verify", tmp_path / "run")

    assert len(endings) == MACHINES and endings == undisturbed(
        kind, tmp_path, endings[0][0], MACHINES
    )
    print(f"{Counter(faults)}: the same bits after {endings[0][0]} steps")
