"""A PyTorch job on three machines loses any of them, and at most three steps with it.

Only its first step is durable, and it takes a snapshot in memory at each of the others.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from campaign_log import (
    TORCHRUN,
    ask_to_end,
    endings_in,
    first_of_each_rank,
    records_in,
    undisturbed,
)
from helpers import stillframe_command
from machines import Machine, family_of, free_port, lose
from serving import eventually
from settings import LONG, SUPPORT

import stillframe

MACHINES, MOST_LOST = 3, 3
MOMENTS = ["at_random", "in_mid_transfer", "in_a_restore_from_peers", "in_a_restore_after_a_crash"]


def has_thread(pid, name):
    with suppress(OSError):
        return any(
            path.read_text() == f"{name}\n" for path in Path(f"/proc/{pid}/task").glob("*/comm")
        )


class Campaign:
    def __init__(self, kind, directory, seed=0, options=()):
        self.directory, self.rng, self.seen = directory, random.Random(seed), 0
        self.port, self.losses = free_port(), []
        self.lay_out(range(MACHINES))
        job = [SUPPORT / "faulty_job.py", kind, directory / "run", directory]
        # torchrun takes its place from a file at each start, so that a test can change that.
        self.machines = [
            Machine(
                directory / f"machine-{n}",
                [
                    "--memory-every=1",
                    *options,
                    "sh",
                    "-c",
                    f'exec env $(cat place-{n}) "$@"',
                    "sh",
                    TORCHRUN,
                    *job,
                ],
                GLOO_SOCKET_IFNAME="lo",
                SEVERAL_MACHINES="1",
                ONLY_MEMORY="1",
            )
            for n in range(MACHINES)
        ]

    def lay_out(self, machines, *more):
        self.ranks = len(machines)
        for place, n in enumerate(machines):
            words = [
                f"PET_NNODES={self.ranks}",
                f"PET_NODE_RANK={place}",
                f"PET_MASTER_PORT={self.port}",
            ]
            (self.directory / f"place-{n}").write_text(" ".join([*words, *more]))

    def await_all(self, condition):
        def found():
            records = records_in(self.directory)[self.seen :]
            time.sleep(0.02)
            return first_of_each_rank(records, self.ranks, condition)

        return eventually(found, 300)

    def await_protection(self):
        return self.await_all(lambda record: (record.get("protected") or 0) > 3)

    def lose(self, victim):
        """Returns the last step that any rank has made."""
        others = [machine for n, machine in enumerate(self.machines) if n != victim]
        lose([self.machines[victim]], others)
        records = records_in(self.directory)
        self.seen = len(records)
        latest = max(place for place, record in enumerate(records) if "resumed" in record)
        return max(record.get("made", record.get("resumed", 0)) for record in records[latest:])

    def await_resumption(self, last):
        records = self.await_all(lambda record: "resumed" in record)
        ((step, wholes),) = {(record["resumed"], record["wholes"]) for record in records}
        assert {r["wholes"] for r in records_in(self.directory) if r.get("made") == step} == {
            wholes
        }
        assert last - MOST_LOST <= step <= last
        self.losses.append(last - step)
        return {record["source"] for record in records}

    def at_random(self, victim):
        time.sleep(self.rng.random())
        return self.lose(victim)

    def in_mid_transfer(self, victim):
        pid = self.machines[victim].process.pid
        while True:
            if has_thread(pid, "sf-copy"):
                time.sleep(self.rng.random() / 500)
                os.kill(pid, signal.SIGSTOP)
                if has_thread(pid, "sf-copy"):
                    return self.lose(victim)
                os.kill(pid, signal.SIGCONT)
            time.sleep(0.0005)

    def in_a_restore_from_peers(self, victim):
        """The new machine goes too, once it has connected to a peer or has read its part."""
        last, machine = self.at_random(victim), self.machines[victim]
        (hold := self.directory / f"hold-{victim}").touch()
        machine.start()
        early = self.rng.random() < 0.5
        while hold.exists():
            if early and any(
                has_thread(pid, "sf-stream") for pid in family_of(machine.process.pid)
            ):
                break
            time.sleep(0.005)
        self.lose(victim)
        hold.unlink(missing_ok=True)
        return last

    def in_a_restore_after_a_crash(self, victim):
        (hold := self.directory / f"hold-{victim}").touch()
        os.kill(self.rng.choice(self.await_protection())["pid"], signal.SIGKILL)
        eventually(lambda: not hold.exists(), 300)
        last = max(r.get("made", 0) for r in records_in(self.directory)[self.seen :])
        self.lose(victim)
        return last

    def close(self):
        for machine in self.machines:
            machine.kill()


@pytest.mark.timeout(5000)
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_any_machine_is_lost_at_any_moment_and_the_job_ends_on_the_same_bits(tmp_path, kind):
    if kind == "ddp" and not LONG:
        pytest.skip("ddp loses its machines under make test-long")
    campaign = Campaign(kind, tmp_path, f"{kind} {os.environ.get('STILLFRAME_SEED', 0)}")
    moments = campaign.rng.sample(MOMENTS * 8, 30) if LONG else MOMENTS[1:3]
    try:
        for moment in moments:
            campaign.await_protection()
            last = getattr(campaign, moment)(victim := campaign.rng.randrange(MACHINES))
            campaign.machines[victim].start()
            assert campaign.await_resumption(last) == {"peer"}
        campaign.await_protection()
        assert [row.step for row in stillframe.snapshots(tmp_path / "run")] == [1]
        ask_to_end(tmp_path)
        for machine in campaign.machines:
            machine.ends_with(0)
    finally:
        campaign.close()
    stillframe_command("verify", tmp_path / "run")
    endings = endings_in(tmp_path)
    assert len(endings) == MACHINES and endings == undisturbed(
        kind, tmp_path, endings[0][0], MACHINES
    )
    print(f"{Counter(moments)}; steps lost: {Counter(campaign.losses)}; {endings[0][0]} steps")


@pytest.mark.parametrize("source", ["peer", "store"])
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_two_machines_go_on_with_the_same_weights_and_optimizer_state(tmp_path, kind, source):
    """They restart by themselves, or give up and are launched again."""
    if not LONG and (kind, source) != ("fsdp", "peer"):
        pytest.skip("the other ways to two machines run under make test-long")
    campaign = Campaign(kind, tmp_path, options=["--wait-for-machine=0"] * (source == "store"))
    try:
        campaign.await_protection()
        # Batch norm's statistics belong to single ranks.
        campaign.lay_out([2, 1], "SKIP=model/3.running_mean,model/3.running_var")
        last = campaign.lose(0)
        for machine in campaign.machines[1:] * (source == "store"):
            machine.ends_with(200).start()
        assert campaign.await_resumption(last) == {source}
        campaign.await_protection()
    finally:
        campaign.close()
