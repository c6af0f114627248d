"""Each machine's images are on the next one too. test_lost_machines.py has this under PyTorch."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
from campaign_log import records_in
from helpers import run
from machines import family_of
from namespaces import network_of
from rings import EACH_STEP, held_bytes, memory_of
from serving import Server, eventually
from settings import COMMAND, LONG

MIB = 2**20
IMAGES, COPIES = "stillframe-run", "stillframe-copies"


@pytest.mark.parametrize("build", ["plain", "asan", "tsan"])
def test_any_machine_may_go_at_any_moment_and_the_protected_step_is_never_lost(start_ring, build):
    rng = random.Random(f"{build} {os.environ.get('STILLFRAME_SEED', 0)}")
    ring = start_ring(
        [[0, 1], [2], [3, 4]], build=build, step_ms=rng.choice([0, 5, 20]), own_kib=1500
    )
    step = 1
    for _ in range(40 if LONG else 4):
        records = ring.await_protection(step)
        if rng.random() < 0.3:
            os.kill(rng.choice(records)["pid"], signal.SIGKILL)
            ring.mark()
            ring.resumption()
        time.sleep(rng.random() / 20)
        promised = max(record["protected"] for record in records + ring.records("step"))
        ring.lose(victim := rng.randrange(3))
        step, source = ring.replace(victim)
        assert step >= promised and source == "peer"
    ring.finish()


def test_a_copy_that_starts_between_two_tries_takes_no_room_from_the_neighbours(start_ring):
    ring = start_ring(step_ms=0, own_kib=1500)
    for crash in range(200 if LONG else 25):
        # The try before has ended once all have resumed, so the steps after that are this one's.
        ring.resumption()
        best = max((record.get("step", 0) for record in records_in(ring.directory)), default=0)
        records = ring.await_all("step", lambda record, best=best: record["step"] > best + 3)
        ring.mark()
        os.kill(records[crash % len(records)]["pid"], signal.SIGKILL)
    ring.resumption()
    assert [machine.events("unprotected") for machine in ring.machines] == [[], [], []]
    ring.finish()


def test_the_default_settings_protect_and_say_what_a_loss_would_cost(start_ring):
    ring = start_ring(options=())
    records = ring.await_protection()
    assert all(r["cost"] == r["step"] - r["protected"] for r in records)
    assert ring.records("step")[0]["protected"] == -1
    for n, machine in enumerate(ring.machines):
        (event,) = machine.events("protected")
        assert (event["machine"], event["transport"]) == ((n + 1) % 3, "tcp")
        assert f"would now cost {event['machine_loss_steps']} step" in event["message"]
    ring.lose(1)
    step, source = ring.replace(1)
    assert step >= records[0]["protected"] and source == "peer"
    assert [r["protected"] for r in ring.records("resumed")] == [-1] * 3
    for n, machine in enumerate(ring.machines):
        event = machine.await_event("resumed")
        assert (event["step"], event["from"], event["lost_steps"] is None) == (step, "peer", n == 1)
    ring.finish()


def test_what_is_replicated_or_unchanged_is_neither_sent_nor_held_again(start_ring):
    ring = start_ring([[0, 1], [2, 3]], own_kib=1024, frozen_kib=8192, shared_kib=16384)
    ring.await_protection(30)
    for machine in ring.machines:
        assert 18 * MIB < machine.await_event("protected")["bytes"] < 20 * MIB
        assert 18 * MIB < held_bytes(machine.process.pid, COPIES) < 24 * MIB
    # After a crash the new attempt's first copy is reported, and it builds on the old one.
    ring.lose(0)
    assert ring.replace(0)[1] == "peer"
    event = eventually(lambda: ring.machines[0].events("protected")[1:])[0]
    assert 2 * MIB < event["bytes"] < 4 * MIB
    ring.finish()


def test_with_two_neighbours_lost_it_falls_back_to_the_store(start_ring):
    ring = start_ring()
    ring.await_protection()
    ring.lose(1, 2)
    assert ring.replace(1, 2) == (1, "store")
    ring.finish()


def test_two_machines_that_are_no_neighbours_may_go_at_once(start_ring):
    ring = start_ring([[0], [1], [2], [3]])
    ring.await_protection()
    ring.lose(0, 2)
    step, source = ring.replace(0, 2)
    assert step > 10 and source == "peer"
    ring.finish()


def damage_copies(machine):
    """Every page that lies within a tensor, so that the manifests still open."""
    for path in memory_of(machine.process.pid, COPIES):
        with open(path, "r+b", buffering=0) as file:
            for at in range(60000, path.stat().st_size, 65536):
                (byte,) = os.pread(file.fileno(), 1, at)
                os.pwrite(file.fileno(), bytes([byte ^ 1]), at)


def test_a_damaged_copy_is_passed_over_on_all_ranks(start_ring):
    ring = start_ring()
    ring.await_protection()
    ring.lose(1)
    damage_copies(ring.machines[2])
    assert ring.replace(1) == (1, "store")
    assert "does not match its digest" in ring.machines[1].text()
    ring.finish()


def test_renumbered_ranks_read_their_parts_wherever_they_are_and_the_old_arenas_go(start_ring):
    ring = start_ring([[0, 1], [2, 3], [4, 5]], own_kib=4096)
    promised = ring.await_protection()[0]["protected"]
    before = held_bytes(ring.machines[0].process.pid, IMAGES)
    ring.lay_out([[4, 5], [0, 1], [2, 3]])
    ring.lose(1)
    step, source = ring.replace(1)
    assert step >= promised and source == "peer"
    ring.await_protection(step + 10)
    assert held_bytes(ring.machines[0].process.pid, IMAGES) < 1.1 * before
    ring.lose(2)
    assert ring.replace(2)[0] > step + 10
    ring.finish()


def test_one_machine_takes_over_the_ranks_of_two_and_then_frees_the_copies(start_ring):
    ring = start_ring([[0], [1]])
    ring.await_protection()
    ring.lay_out([[], [0, 1]])
    pid = ring.machines[1].process.pid
    assert held_bytes(pid, COPIES) > 0
    ring.machines[0].kill()
    assert (event := ring.machines[1].await_event("resumed"))["from"] == "peer" and event[
        "step"
    ] > 10
    eventually(lambda: held_bytes(pid, COPIES) == 0)
    ring.finish()


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_job_that_gives_up_stores_the_lost_machines_part_too(start_ring, victim):
    """A copy is under way most of the time, so the newer of the pinned steps is often not whole."""
    options, step = [EACH_STEP, "--wait-for-machine=0"], 10
    ring = start_ring([[1, 0], [3, 2], [5, 4]], options, own_kib=2000, step_ms=0)
    for _ in range(10 if LONG else 2):
        promised = ring.await_protection(step)[0]["protected"]
        ring.lose(victim)
        for n, machine in enumerate(ring.machines):
            assert n == victim or machine.ends_with(200)
        step = ring.stored_steps()[-1]
        assert step >= promised
        assert ring.replace(0, 1, 2) == (step, "store")
    ring.finish()


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_survivors_that_have_no_link_may_be_stopped_one_by_one(start_ring, order, stop):
    ring = start_ring(own_kib=2000, step_ms=0)
    promised = ring.await_protection()[0]["protected"]
    ring.lose(0)
    for machine in (ring.machines[n] for n in order):
        assert ring.stored_steps() == [1]
        eventually(lambda machine=machine: len(family_of(machine.process.pid)) > 2)
        machine.process.send_signal(stop)
        assert machine.ends_with(128 + stop) and "cannot write" not in machine.text()
    step = ring.stored_steps()[-1]
    assert step >= promised and machine.events("flushed")[-1]["saved"]
    assert ring.replace(0, 1, 2) == (step, "store")
    ring.finish()
    assert not list(ring.location.glob("*.4294967295.*"))


def test_a_job_that_gives_up_on_a_new_machine_stores_what_its_peers_hold(start_ring):
    ring = start_ring(options=[EACH_STEP, "--max-restarts=1"])
    promised = ring.await_protection()[0]["protected"]
    ring.lose(2)
    ring.machines[2].environment["RIG_OWN_KIB"] = "1"
    ring.machines[2].start()
    for machine in ring.machines:
        assert machine.process.wait(120) != 0
    assert ring.stored_steps()[-1] >= promised
    ring.stillframe("verify")


def test_no_step_past_a_milestone_is_protected_until_that_is_stored(start_ring, tmp_path):
    server = Server(COMMAND, tmp_path)
    try:
        ring = start_ring(keep_every=60, location=server.url())
        ring.await_protection(5)
        server.process.send_signal(signal.SIGSTOP)
        assert ring.records("step")[-1]["step"] < 60
        assert max(r["protected"] for r in ring.await_all("step", lambda r: r["step"] == 80)) < 60
        server.process.send_signal(signal.SIGCONT)
        ring.await_protection(80)
        assert 60 in ring.stored_steps()
        ring.finish()
    finally:
        server.stop()


def test_copies_that_slow_the_steps_are_made_less_often(start_ring):
    """A copy costs 10 ms and may take half of 1%, so one comes every hundred steps of 20 ms."""
    ring = start_ring(
        [[0], [1]], options=(), contention_ms=10, own_kib=1, frozen_kib=1, shared_kib=1
    )
    ring.await_all("step", lambda record: record["step"] > 500)
    late = {r["protected"] for r in ring.records("step") if r["rank"] == 0 and r["step"] > 250}
    assert 1 <= len(late) <= 10 and min(late) > 1
    ring.finish()


def test_without_copies_on_one_machine_the_others_say_so(start_ring):
    ring = start_ring([[0], [1]])
    ring.await_protection()
    ring.lose(1)
    ring.machines[1].command.insert(ring.machines[1].command.index("--json"), "--no-peer-copies")
    assert ring.replace(1)[1] == "peer"
    assert "the machine of rank 1 takes no copies" in ring.machines[0].text()
    ring.finish()


def test_two_runs_of_one_job_are_both_protected(start_ring):
    ring = start_ring(runs=2)
    for run_number in (0, 1):
        ring.await_protection(run=run_number)
    ring.lose(2)
    ring.replace(2)
    assert [ring.resumption(n)[1] for n in (0, 1)] == ["peer", "peer"]
    ring.finish()


def test_memory_stays_flat_and_within_the_budget_over_a_thousand_steps(start_ring):
    budget = 44
    ring = start_ring(own_kib=5000, step_ms=1, staging_mib=budget, every=97)
    samples = []
    for step in (100, 400, 700, 1100):
        ring.await_protection(step)
        pids = [machine.process.pid for machine in ring.machines]
        held = max(held_bytes(pid, IMAGES) + held_bytes(pid, COPIES) for pid in pids)
        with open(f"/proc/{pids[0]}/status") as status:
            own = next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))
        samples.append((held, own, len(os.listdir(f"/proc/{pids[0]}/fd"))))
    print(samples)
    held, own, descriptors = zip(*samples, strict=True)
    assert 30 * MIB < max(held) <= budget * MIB and held[-1] <= held[1] + MIB / 4
    assert own[-1] <= own[0] + MIB and descriptors[-1] <= descriptors[0] + 4
    ring.finish()


def test_with_too_little_memory_it_says_once_what_is_not_protected(start_ring):
    hosts = [{}, {"RIG_STAGING_MIB": "20"}, {}]
    ring = start_ring(own_kib=5000, hosts=hosts)
    record = ring.await_all("step", lambda record: record["step"] > 30)[0]
    assert record["protected"] == -1 and record["cost"] == record["step"] - 1
    os.kill(record["pid"], signal.SIGKILL)
    assert ring.machines[0].await_event("resumed")["from"] == "memory"
    ring.mark()
    ring.finish()
    told = [
        [event["message"] for event in m.events("unprotected", "protected")] for m in ring.machines
    ]
    assert list(map(len, told)) == [1, 1, 1]
    assert (
        "since the last durable snapshot" in told[0][0] and "machine of rank 1 says" in told[0][0]
    )
    assert "rank 1 needs" in told[1][0] and "Raise staging_bytes" in told[1][0]


def test_a_machine_that_has_no_room_for_a_larger_neighbour_is_named(start_ring):
    ring = start_ring([[0, 1, 2, 3], [4]], own_kib=5000, staging_mib=44)
    assert "machine of rank 4 failed" in ring.machines[0].await_event("unprotected")["message"]
    ring.machines[1].await_event("unprotected")
    ring.finish()


def test_a_wrong_traffic_class_is_refused_before_the_job_starts(start_ring):
    ring = start_ring([[0]], hosts=[{"STILLFRAME_PEER_TRAFFIC_CLASS": "low"}])
    assert ring.machines[0].process.wait() != 0 and not ring.records("resumed")
    assert 'STILLFRAME_PEER_TRAFFIC_CLASS is "low"' in ring.machines[0].text()


# ---- On links of their own ----


@pytest.fixture
def linked():
    with network_of(2) as (_, hosts):
        yield (
            hosts,
            [{"prefix": h.prefix, "RIG_ADDRESS": f"192.0.2.{n + 1}"} for n, h in enumerate(hosts)],
        )


def set_rate(hosts, rate):
    for host in hosts:
        limit = ["tbf", "rate", rate, "burst", "64k", "latency", "50ms"]
        run([*host.prefix, "tc", "qdisc", "replace", "dev", "eth", "root", *limit])


def test_over_a_link_cut_to_a_tenth_images_are_skipped_and_training_never_waits(start_ring, linked):
    hosts, arguments = linked
    set_rate(hosts, "400mbit")
    ring = start_ring([[0], [1]], hosts=arguments, own_kib=1500, step_ms=40)
    first = ring.await_protection(20)[0]
    set_rate(hosts, "40mbit")
    ring.await_protection(first["step"] + 60)
    slow = [r for r in ring.records("step") if r["rank"] == 0 and r["step"] > first["step"] + 10]
    # A rank that waited for each copy would have had every step protected.
    assert len({r["protected"] for r in slow}) < len(slow) / 4
    assert slow[-1]["stalled"] - slow[0]["stalled"] < 0.05 * (slow[-1]["time"] - slow[0]["time"])
    promised = slow[-1]["protected"]
    ring.lose(1)
    step, source = ring.replace(1)
    assert step >= promised and source == "peer"
    ring.finish()


def test_a_crash_in_a_slow_copy_does_not_end_the_copies(start_ring, linked):
    """The copy is still coming in while the new ranks are starting."""
    hosts, arguments = linked
    set_rate(hosts, "40mbit")
    ring = start_ring([[0], [1]], hosts=arguments, own_kib=6000, setup_ms=2000)
    pid = ring.await_all("step", lambda record: record["step"] == 10)[1]["pid"]
    os.kill(pid, signal.SIGKILL)
    ring.mark()
    step, source = ring.resumption()
    assert source == "memory"
    ring.await_protection(step)
    assert not any(machine.events("unprotected") for machine in ring.machines)


TAP = """
import socket, sys
with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
    tap.bind(("eth", 0x0800))
    seen = []
    while sum(map(len, seen)) < 3_000_000:
        seen.append(tap.recv(1 << 17))
print(*{packet[1] & ~3 for packet in seen if len(packet) > 9000})
open(sys.argv[1], "wb").write(b"".join(seen))
"""


@pytest.mark.parametrize(("setting", "expected"), [("", "32"), ("104", "104")])
def test_copies_are_encrypted_and_have_their_own_traffic_class(
    start_ring, linked, tmp_path, setting, expected
):
    hosts, arguments = linked
    arguments = [host | {"STILLFRAME_PEER_TRAFFIC_CLASS": setting} for host in arguments]
    tap = subprocess.Popen(
        [*hosts[1].prefix, sys.executable, "-c", TAP, tmp_path / "wire"],
        stdout=subprocess.PIPE,
        text=True,
    )
    time.sleep(0.5)
    ring = start_ring([[0], [1]], hosts=arguments)
    assert tap.communicate(timeout=60)[0].split() == [expected]
    # The frozen tensor is in the first copy, as it is in the store.
    stored = next((tmp_path / "run").glob("step-0000000001.*.0.0.data*")).read_bytes()
    wire = (tmp_path / "wire").read_bytes()
    assert not any(stored[at : at + 32] in wire for at in range(5000, 600_000, 20_000))
    ring.finish()
