import contextlib
import json
import os
import re
import socket
import subprocess

import pytest
from conftest import BUILD, packets, shell
from serving import eventually

MIB = 2**20
LONG = bool(os.environ.get("STILLFRAME_TEST_LONG"))
SO_RCVBUFFORCE = 33
RAW_DRIVE = "/dev/nvme1n1"
BOTH = pytest.mark.parametrize("transport", ["rdma", "tcp"])
# tests/python/test_outages.py has these faults over TCP too, on loopback.
BOTH_IF_LONG = BOTH if LONG else pytest.mark.parametrize("transport", ["rdma"])


def start(server, steps, mib=16, prefix=(), **settings):
    return subprocess.Popen(
        [*prefix, BUILD / "tests/saver", server.url(), str(mib), str(steps)],
        env=os.environ | {f"STILLFRAME_{name.upper()}": str(v) for name, v in settings.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(client, status=0):
    output, _ = client.communicate(timeout=300)
    assert client.returncode == status, output
    return output


def command(*arguments):
    result = subprocess.run([BUILD / "stillframe", *arguments, "--json"], stdout=subprocess.PIPE)
    assert result.returncode == 0, result.stdout
    return json.loads(result.stdout)


def shape(rule, links=("veth0", "veth1")):
    for link in links:
        shell(f"tc qdisc replace dev {link} root netem limit 100000 {rule}")


def dropped_packets():
    listing = subprocess.check_output(["tc", "-s", "-j", "qdisc", "show", "dev", "veth0"])
    return json.loads(listing)[0]["drops"]


def sectors_trimmed():
    with open(f"/sys/block/{os.path.basename(RAW_DRIVE)}/stat") as counters:
        return int(counters.read().split()[13])


def in_mid_transfer(server, transport, **settings):
    """A client whose step 1 is durable, and whose step 2 is held up on the link."""
    finish(start(server, 1, transport=transport))
    before = server.metric("bytes_total", 'direction="write"')
    shape("rate 40mbit", ["veth0"])
    client = start(server, 1, transport=transport, **settings)
    eventually(lambda: server.metric("bytes_total", 'direction="write"') > before)
    assert client.poll() is None
    return client


def test_the_verbs():
    result = subprocess.run([BUILD / "tests/test_verbs"], cwd="/tmp/nvme")
    assert result.returncode == 0


def test_rdma_is_chosen_by_itself_and_carries_the_payload_in_its_traffic_class(serve):
    server = serve("--traffic-class", "104")
    for setting, expected in (({}, 104), ({"traffic_class": 32}, 32)):
        before = packets("rxe0"), packets("rxe1")
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
            tap.bind(("veth1", 0x0800))
            tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * MIB)
            assert "goes by RDMA" in finish(start(server, 1, **setting))
            tap.settimeout(10)
            packet = b""
            while len(packet) < 4096 or packet[9] != socket.IPPROTO_UDP:
                packet = tap.recv(9000)
        assert packet[1] & ~3 == expected
        assert packets("rxe1") - before[1] > 16 * MIB / 4096
    assert packets("rxe0") - before[0] > 16 * MIB / 4096
    assert server.metric("bytes_total", 'transport="tcp"') == 0
    assert 'nic="rxe1",port="1",counter="out_of_seq_request"' in server.get("/metrics")[1]


@pytest.mark.parametrize("options", [[], ["--plain-data"]], ids=["encrypted", "plain"])
def test_a_tap_on_the_link_sees_stored_bytes_only_with_plain_data(serve, options):
    server, wire = serve(*options), {}
    for link, steps in (("veth1", 1), ("veth0", 0)):
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
            tap.bind((link, 0x0800))
            tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 * MIB)
            output = finish(start(server, steps, mib=1, transport="rdma"))
            tap.setblocking(False)
            wire[link] = bytearray()
            with contextlib.suppress(BlockingIOError):
                while True:
                    wire[link] += tap.recv(9000)
    assert "restored 1" in output
    (data,) = server.drive.rglob("*.data.sf")
    stored = data.read_bytes()
    samples = [stored[at : at + 32] for at in range(MIB // 2, MIB, MIB // 16)]
    for seen in wire.values():
        assert len(seen) > MIB and any(sample in seen for sample in samples) == bool(options)
    rows = command("doctor", server.url())
    (route,) = (row["detail"] for row in rows if row["check"] == "route")
    assert ("GPUDirect needs a server with --plain-data" in route) != bool(options)


@BOTH
def test_loss_and_delay_lose_nothing(serve, transport):
    server = serve("--timeout", "8")
    shape("loss 1% delay 20ms")
    assert "warning" not in finish(start(server, 1, mib=9, transport=transport))
    output = finish(start(server, 0, mib=9, transport=transport))
    assert "restored 1" in output and "warning" not in output
    assert dropped_packets() > 0


@BOTH
def test_a_snapshot_is_finished_when_a_dead_link_comes_back(serve, transport):
    server = serve("--timeout", "5")
    client = in_mid_transfer(server, transport, timeout=32)
    shape("loss 100%")
    while "lost touch" not in (line := client.stdout.readline()):
        assert line
    shape("")
    assert "durable 2" in finish(client)
    assert "restored 2" in finish(start(server, 0, transport=transport))


@BOTH_IF_LONG
def test_a_link_that_stays_dead_hangs_neither_side(serve, transport):
    server = serve("--timeout", "5")
    client = in_mid_transfer(server, transport, timeout=12)
    shape("loss 100%")
    output = finish(client, status=1)
    assert "gave up on the server" in output and "Step 1 is intact" in output
    server.assert_nothing_is_held()
    shape("")
    assert "restored 1" in finish(start(server, 0, transport=transport))


@BOTH_IF_LONG
def test_a_snapshot_is_finished_after_the_server_is_killed(serve, transport):
    server = serve()
    client = in_mid_transfer(server, transport)
    server.stop()
    shape("")
    server.start()
    output = finish(client)
    assert "lost touch" in output and "durable 2" in output
    assert "restored 2" in finish(start(server, 0, transport=transport))


@BOTH_IF_LONG
def test_a_killed_client_leaves_no_slot_and_no_part(serve, transport):
    server = serve()
    client = in_mid_transfer(server, transport)
    client.kill()
    finish(client, status=-9)
    shape("")
    server.assert_nothing_is_held()
    assert list(server.drive.rglob("*.part"))
    assert "restored 1" in finish(start(server, 1, transport=transport))
    assert not list(server.drive.rglob("*.part"))


def locked(kib):
    drop = ["--bounding-set", "-ipc_lock", "--inh-caps", "-ipc_lock"]
    return ["prlimit", f"--memlock={kib * 1024}", "setpriv", *drop]


@pytest.mark.parametrize(("kib", "route"), [(8192, "RDMA"), (64, "TCP")])
def test_a_client_works_within_its_memlock_or_falls_back(serve, kib, route):
    server = serve("--plain-data")
    output = finish(start(server, 1, prefix=locked(kib)))
    assert output.splitlines()[-1].startswith(route) and f"`ulimit -l` is {kib} KiB" in output
    assert "restored 1" in finish(start(server, 0, prefix=locked(kib)))


def test_a_server_short_of_memlock_sends_its_clients_to_tcp(serve):
    output = finish(start(serve(prefix=locked(8192)), 1))
    assert "on the server" in output and "`ulimit -l` is 8192 KiB" in output


def test_32_clients_at_once(serve):
    server, mib = serve(), 4 if LONG else 1
    (row, _) = command("bench", server.url(), "--clients", "32", "--size", f"{mib}M")
    assert row["route"].startswith("RDMA") and row["save_bytes_per_second"] > 0
    assert server.metric("bytes_total", 'transport="rdma"', 'direction="write"') == 32 * mib * MIB
    assert server.peak_memory() < 64 * MIB + 256e6


def test_a_raw_nvme_drive_keeps_the_contract_and_is_served_by_rdma(serve):
    mounted = subprocess.run([BUILD / "stillframe", "format", "/dev/nvme0n1"], capture_output=True)
    assert mounted.returncode == 1 and b"in use" in mounted.stderr
    command("format", RAW_DRIVE)
    environment = os.environ | {"STILLFRAME_TEST_DRIVE": RAW_DRIVE}
    subprocess.run([BUILD / "tests/test_raw"], cwd="/tmp/nvme", env=environment, check=True)
    server = serve(drive=RAW_DRIVE)
    trimmed = sectors_trimmed()
    assert "goes by RDMA" in finish(start(server, 2, mib=8))
    assert sectors_trimmed() - trimmed >= 8 * MIB / 512
    server.stop()
    server.start()
    assert "restored 2" in finish(start(server, 0, mib=8))


def test_doctor_sees_the_ports_and_the_route(serve):
    rows = command("doctor", serve().url("new"))
    verdicts = {row["check"]: row["verdict"] for row in rows}
    for check in ("rdma", "port", "gid", "mtu", "memlock", "location", "route"):
        assert verdicts[check] == "ok", rows
    assert "congestion" in verdicts


@pytest.fixture(scope="module")
def second_pair_of_nics():
    shell("""
        ip link add veth2 mtu 9000 type veth peer name veth3 mtu 9000
        ip address add 198.51.100.1/24 dev veth2 metric 1
        ip address add 198.51.100.2/24 dev veth3 metric 2
        ip rule add pref 11 iif lo to 198.51.100.2 lookup main
        for n in 2 3; do ip link set veth$n up; rdma link add rxe$n type rxe netdev veth$n; done
    """)
    yield
    shell("ip address flush dev veth2; ip address flush dev veth3")


@pytest.mark.parametrize(("link", "address"), [("veth2", "198.51.100.2"), ("veth0", "192.0.2.2")])
def test_two_nics_are_both_used_and_either_is_enough(serve, second_pair_of_nics, link, address):
    rdma = ["--rdma", "192.0.2.2", "--rdma", "198.51.100.2", "--timeout", "5"]
    server = serve(*rdma, host="0.0.0.0")
    server.url = lambda: f"sf://192.0.2.2:{server.addresses['listen'].split(':')[1]}/run"
    before = packets("rxe1"), packets("rxe3")
    # It saves on and on, since a second stream may take longer to connect than a few saves do.
    client, lines = start(server, 100, timeout=24), []

    def read_until(pattern):
        while not (found := re.search(pattern, line := client.stdout.readline())):
            lines.append(line)
            assert line, lines
        return found[1]

    try:
        while packets("rxe1") < before[0] + 500 or packets("rxe3") < before[1] + 500:
            read_until(r"durable (\d+)")
        shape("loss 100%", [link])
        assert read_until(r"to (\S+) failed:") == address
        read_until(r"durable (\d+)")
        step = int(read_until(r"durable (\d+)"))
    finally:
        shape("", [link])
        client.kill()
    finish(client, status=-9)
    assert set(re.findall(r"to (\S+) failed:", "".join(lines))) <= {address}
    assert server.metric("bytes_total", 'transport="tcp"') == 0
    output = finish(start(server, 0, rdma_devices="rxe0"))
    assert int(re.search(r"restored (\d+)", output)[1]) >= step
