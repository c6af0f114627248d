"""These run inside `tests/rigs/rdma-vm --iommu --nvme 2`: see docs/guides/spdk.md."""

import os
import subprocess
from pathlib import Path

import pytest
from serving import ALICE, eventually

BUILD = Path(__file__).parents[2] / "build/spdk"
PCI = Path("/sys/bus/pci")


class Controller:
    def __init__(self, address):
        self.address, self.url = address, f"spdk://{address}"
        self.sysfs = PCI / "devices" / address

    def bind(self, driver):
        if (self.sysfs / "driver").exists():
            (self.sysfs / "driver/unbind").write_text(self.address)
        (self.sysfs / "driver_override").write_text(driver)
        (PCI / "drivers_probe").write_text(self.address)

    def give_to_the_kernel(self):
        """Returns its block device."""
        self.bind("nvme")
        namespace = eventually(lambda: next(self.sysfs.glob("nvme/*/nvme*n1"), None))
        device = Path("/dev") / namespace.name
        eventually(device.exists)
        return device


def pytest_sessionstart():
    capabilities = Path("/sys/class/iommu/dmar0/intel-iommu/cap")
    if not Path("/run/kernel").exists() or not capabilities.exists():
        pytest.exit("these tests erase NVMe drives: run them in `rdma-vm --iommu`", 2)
    if (int(capabilities.read_text(), 16) >> 16 & 0x3F) + 1 < 48:
        pytest.exit("the VM's IOMMU is too narrow for I/O in place: give it aw-bits=48", 2)
    subprocess.run(["modprobe", "vfio-pci"], check=True)
    os.environ["STILLFRAME_KEY"] = ALICE
    os.environ["STILLFRAME_RDMA_MODULE"] = str(BUILD / "libstillframe-rdma.so")
    os.environ["STILLFRAME_SPDK_MODULE"] = str(BUILD / "libstillframe-spdk.so")


@pytest.fixture
def controllers():
    """All of them, blank and bound to vfio-pci."""
    if not (BUILD / "libstillframe-spdk.so").exists():
        pytest.skip("build/spdk has no SPDK module; see docs/guides/spdk.md")
    found = [
        Controller(device.name)
        for device in sorted((PCI / "devices").iterdir())
        if (device / "class").read_text().strip() == "0x010802"
    ]
    for controller in found:
        subprocess.run(["blkdiscard", "--force", controller.give_to_the_kernel()], check=True)
        controller.bind("vfio-pci")
    return found


@pytest.fixture
def nvme(controllers):
    return controllers[0]
