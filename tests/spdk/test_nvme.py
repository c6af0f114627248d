import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import BUILD
from serving import ALICE, Server

MIB, PAGE = 2**20, 4096
STILLFRAME = BUILD / "stillframe"
BOUND_BY_ULIMIT = ["setpriv", "--bounding-set", "-ipc_lock", "--inh-caps", "-ipc_lock"]


def run(*command, status=0, **environment):
    result = subprocess.run(
        command, capture_output=True, text=True, cwd="/tmp", env=os.environ | environment
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def save(location, steps, **environment):
    result = run(BUILD / "tests/saver", location, "16", str(steps), **environment)
    assert "warning" not in result.stderr
    return result.stdout


def refusal(url, *prefix):
    result = run(*prefix, STILLFRAME, "format", url, status=1)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and url in result.stderr
    return result.stderr


class RawServer(Server):
    def __init__(self, directory, first, *others):
        self.first = first
        options = ["--pool", "64M", *(word for other in others for word in ("--drive", other))]
        super().__init__(STILLFRAME, directory, *options, host="192.0.2.2", keys=[ALICE])

    def start(self):
        self.command[self.command.index("--drive") + 1] = self.first
        super().start()


@contextmanager
def serving(directory, *controllers):
    for controller in controllers:
        run(STILLFRAME, "format", controller.url)
    server = RawServer(directory, *(controller.url for controller in controllers))
    try:
        yield server
    finally:
        print(server.log())
        server.stop()


def write_requests(device):
    """As the kernel was given them, before it merged any."""
    fields = Path(f"/sys/class/block/{device.name}/stat").read_text().split()
    return int(fields[4]) + int(fields[5])


def bytes_in_spdks_heap(server):
    """Pages that are mostly not zeros, as payload is. The bounce buffers are in that heap."""
    process = Path(f"/proc/{server.process.pid}")
    span = re.search(r"^(\w+)-(\w+) .*memfd:nohuge", (process / "maps").read_text(), re.MULTILINE)
    start, end = (int(text, 16) for text in span.groups())
    with open(process / "mem", "rb", buffering=0) as memory:
        samples = (os.pread(memory.fileno(), 256, at) for at in range(start, end, 4 * PAGE))
        return 4 * PAGE * sum(sample.count(0) < 16 for sample in samples)


@pytest.mark.parametrize("program", ["test_disk", "test_spdk"])
def test_the_c_suite_passes_on_a_controller(nvme, program):
    result = run(*BOUND_BY_ULIMIT, BUILD / "tests" / program, STILLFRAME_TEST_NVME=nvme.address)
    print(result.stdout)
    assert "SKIPPED" not in result.stdout + result.stderr


def test_a_drive_passes_between_the_kernel_and_spdk(nvme):
    device = nvme.give_to_the_kernel()
    run(STILLFRAME, "format", device)
    assert "durable 1" in save(f"{device}/run", 1)
    nvme.bind("vfio-pci")
    output = save(f"{nvme.url}/run", 1)
    assert "restored 1" in output and "durable 2" in output
    device = nvme.give_to_the_kernel()
    assert "restored 2" in save(f"{device}/run", 0)


def test_an_aio_bdev_claims_a_block_device_and_writes_it_in_large_pieces(nvme):
    device = nvme.give_to_the_kernel()
    with open(os.open(device, os.O_RDONLY | os.O_EXCL)):
        assert "in use" in run(STILLFRAME, "format", f"spdk://{device}", status=1).stderr
    run(STILLFRAME, "format", f"spdk://{device}")
    before = write_requests(device)
    assert "durable 1" in save(f"spdk://{device}/run", 1)
    assert write_requests(device) - before < 16 * MIB / (64 * 1024)
    assert "restored 1" in save(f"{device}/run", 0)


def test_spdk_prints_nothing_and_leaves_no_directory(nvme):
    result = run(STILLFRAME, "format", nvme.url)
    assert result.stderr == "" and re.fullmatch(r"formatted .*\n", result.stdout)
    assert not list(Path("/var/run").glob("dpdk/*"))


def test_each_refusal_has_its_remedy(nvme):
    assert "lspci" in refusal("spdk://0000:7f:00.0")
    assert "not an NVMe controller" in refusal("spdk://0000:00:00.0")
    assert "ulimit -l" in refusal(nvme.url, "prlimit", f"--memlock={8 * MIB}", *BOUND_BY_ULIMIT)
    with open(f"/dev/vfio/{(nvme.sysfs / 'iommu_group').resolve().name}"):
        assert "in use" in refusal(nvme.url)
    nvme.give_to_the_kernel()
    assert "bound to nvme, not to vfio-pci" in refusal(nvme.url)


@pytest.mark.parametrize("drives", [1, 2])
def test_a_snapshot_goes_by_rdma_to_nvme_and_back_with_no_copy(controllers, tmp_path, drives):
    assert len(controllers) >= drives
    with serving(tmp_path, *controllers[:drives]) as server:
        before = bytes_in_spdks_heap(server)
        output = save(server.url(), 1, STILLFRAME_TRANSPORT="rdma")
        assert "durable 1" in output and "RDMA, encrypted" in output
        assert bytes_in_spdks_heap(server) - before < MIB / 4
        server.stop(signal.SIGKILL)
        server.start()
        assert "restored 1" in save(server.url(), 0, STILLFRAME_TRANSPORT="rdma")
        assert bytes_in_spdks_heap(server) - before < MIB / 4
        assert server.metric("bytes_total", 'transport="rdma"') >= 16 * MIB
        assert server.metric("bytes_total", 'transport="tcp"') == 0
        assert "cannot reach" not in server.log()
        assert server.stop(signal.SIGTERM) == 0
