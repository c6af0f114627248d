"""Two machines, each with one of the NICs, keep each other's images."""

from campaign_log import ask_to_end
from conftest import BUILD, packets
from rings import Ring

NICS = ("rxe0", "rxe1")
MIB, MTU = 2**20, 4096


def counts():
    return [packets(nic) for nic in NICS]


def test_the_copies_and_the_restore_cross_by_rdma(tmp_path):
    hosts = [
        {"RIG_ADDRESS": f"192.0.2.{n + 1}", "STILLFRAME_RDMA_DEVICES": nic}
        for n, nic in enumerate(NICS)
    ]
    before = counts()
    ring = Ring(
        tmp_path,
        [[0], [1]],
        ["--memory-every=1"],
        build=BUILD.name,
        hosts=hosts,
        own_kib=1024,
        frozen_kib=4096,
        step_ms=500,
    )
    try:
        promised = ring.await_protection(2)[0]["protected"]
        for machine, now, earlier in zip(ring.machines, counts(), before, strict=True):
            assert machine.await_event("protected")["transport"] == "rdma"
            assert now - earlier > 5 * MIB / MTU
        ring.lose(0)
        # With no step to make, only the restore crosses.
        ask_to_end(tmp_path)
        before = counts()
        step, source = ring.replace(0)
        assert step >= promised and source == "peer"
        assert counts()[0] - before[0] > 5 * MIB / MTU
        assert "goes by RDMA, encrypted" in ring.machines[0].ends_with(0).text()
    finally:
        ring.close()
        print(*(machine.text() for machine in ring.machines), counts(), before)
