"""How real ranks meet, what their rounds cost, and what ends a wait for one."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import psutil
import pytest
import torch
import torch.distributed as dist
from namespaces import can_make_networks
from serving import eventually
from settings import ROOT

import stillframe
from ranks import on_ranks
from stillframe._arrays.torch.roll_call import RollCall, absent_from

needs_networks = pytest.mark.skipif(
    not can_make_networks(), reason="making network namespaces needs root"
)


@pytest.fixture
def in_own_network(monkeypatch):
    """Calls a function in a process that has a loopback interface of its own."""
    monkeypatch.syspath_prepend(ROOT)
    from bench.harness.links import enter_own_network

    with ProcessPoolExecutor(1, get_context("fork"), enter_own_network) as pool:
        yield lambda *call: pool.submit(*call).result()


@needs_networks
def test_sockets_and_requests_are_bounded_and_hops_grow_as_the_logarithm(tmp_path, in_own_network):
    from bench.scenarios.rounds import count_rounds

    count = partial(count_rounds, tmp_path, steps=False)
    few, many = in_own_network(count, 5), in_own_network(count, 20)
    assert few.pop("requests") == many.pop("requests")
    assert few == {"sockets": 4, "small": 2, "large": 2}
    assert many == {"sockets": 5, "small": 4, "large": 4}


def save_through(location, address):
    for command in ("link add own up type veth peer name far", "link set far up"):
        subprocess.run(["ip", *command.split()], check=True)
    subprocess.run(["ip", "address", "flush", "dev", "own"], check=True)
    subprocess.run(["ip", "address", "add", f"{address}/64", "dev", "own", "nodad"], check=True)

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "none"
        with pytest.raises(stillframe.RanksError, match=r"from none \(no such interface"):
            stillframe.Checkpointer(location, {})
        os.environ["GLOO_SOCKET_IFNAME"] = "own,lo"
        with stillframe.Checkpointer(location, {"w": torch.ones(1)}) as ckpt:
            ckpt.save(1)
            return [s.laddr.ip for s in psutil.Process().net_connections("tcp6")]

    return on_ranks(2, main)


@needs_networks
@pytest.mark.parametrize("address", ["2001:db8::1", "fe80::1"])
def test_ranks_use_the_named_interface_also_with_ipv6_alone(location, in_own_network, address):
    assert in_own_network(save_through, location, address) == [[address]] * 2


def call_roll(store, present, ranks=3, timeout_seconds=60, late=0):
    """Each one's name or error. Rank 0 comes `late` seconds after the others."""

    def answer(rank):
        time.sleep(late * (rank == 0))
        try:
            return RollCall(store, rank, ranks, timeout_seconds).name
        except stillframe.RanksError as error:
            return str(error).partition(" made no Checkpointer")[0]

    with ThreadPoolExecutor(len(present)) as pool:
        return list(pool.map(answer, present))


def test_ranks_meet_anew_in_a_store_that_earlier_tries_have_used():
    store = dist.HashStore()
    assert call_roll(store, [1, 2], timeout_seconds=0.05) == ["rank 0"] * 2
    (first,) = set(call_roll(store, [0, 1, 2]))
    assert call_roll(store, [1, 2], timeout_seconds=0.05) == ["rank 0"] * 2
    assert call_roll(store, [3], ranks=4, timeout_seconds=0.05) == ["rank 0"]
    (second,) = set(call_roll(store, [0, 1, 2], late=0.05))
    assert call_roll(store, [0], timeout_seconds=0.05) == ["ranks 1, 2"]
    assert call_roll(store, [2], timeout_seconds=0.05) == ["rank 1"]
    (third,) = set(call_roll(store, [0, 1, 2], late=0.05))
    assert len({first, second, third}) == 3


def test_of_many_absent_ranks_the_first_are_named():
    store = dist.HashStore()
    for rank in set(range(200)) - {63, 64, 199}:
        store.set(str(rank), "")
    assert absent_from(store, 63) == ""
    assert absent_from(store, 200) == "ranks 63, 64, 199"
    assert absent_from(store, 2**18).endswith(" 211, 212 and more")


def test_a_killed_rank_is_named_at_once_though_its_worker_lives_and_others_are_away(tmp_path):
    def main(rank):
        ckpt = stillframe.Checkpointer(tmp_path / "run", {}, timeout_seconds="1h")
        if rank == 1:
            if os.fork() == 0:
                eventually((tmp_path / "told").exists)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:
            try:
                ckpt.save(1)
            except stillframe.RanksError as error:
                (tmp_path / "error").write_text(str(error))
            (tmp_path / "told").touch()
        eventually((tmp_path / "told").exists)

    with pytest.raises(FileNotFoundError):  # Rank 1 leaves no result.
        on_ranks(3, main)
    assert (tmp_path / "error").read_text().endswith("Look at the log of rank 1")


def test_ctrl_c_ends_the_wait_for_a_rank(location):
    def main(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ckpt = stillframe.Checkpointer(location, {}, timeout_seconds="1h")
        if rank == 0:
            for call in (ckpt.restore, partial(stillframe.Checkpointer, location / "other", {})):
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
                with pytest.raises(KeyboardInterrupt):
                    call()
        dist.barrier()

    on_ranks(2, main)
