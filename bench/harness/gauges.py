"""The CPU time of this process and its descendants, and the whole machine's use of memory.

A process of its own watches the memory, so that the training loop keeps its interpreter.
"""

import contextlib
import ctypes
import select
import subprocess
import sys
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.02


class Gauges:
    def __init__(self) -> None:
        self.watcher = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def peak_bytes(self) -> list[int]:
        """Since the last call: of host memory, and of GPU memory if there is a GPU."""
        self.watcher.stdin.write(b"\n")
        return [int(word) for word in self.watcher.stdout.readline().split()]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            if process.pid != self.watcher.pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += sum(process.cpu_times()[:4])  # its own, and its ended children's
        return total


def _host_bytes() -> int:
    """Counts once what processes share, and leaves out the page cache."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    used = (line for line in lines if line.startswith(("AnonPages:", "Shmem:")))
    return 1024 * sum(int(line.split()[1]) for line in used)


class _Nvml:
    def __init__(self) -> None:
        self.library, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetCount_v2", ctypes.byref(count))
        self.devices = [ctypes.c_void_p() for _ in range(count.value)]
        for index, device in enumerate(self.devices):
            self._call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(device))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise OSError(f"{name} returned {status}")

    def used_bytes(self) -> int:
        memory, used = (ctypes.c_ulonglong * 3)(), 0  # total, free, used
        for device in self.devices:
            self._call("nvmlDeviceGetMemoryInfo", device, memory)
            used += memory[2]
        return used


def _watch() -> None:
    gauges = [_host_bytes]
    with contextlib.suppress(OSError):
        nvml = _Nvml()
        nvml.used_bytes()
        gauges.append(nvml.used_bytes)
    peaks = [0] * len(gauges)
    while True:
        asked, _, _ = select.select([sys.stdin], [], [], SAMPLE_SECONDS)
        peaks = [max(peak, gauge()) for peak, gauge in zip(peaks, gauges, strict=True)]
        if asked:
            if not sys.stdin.readline():
                return
            print(*peaks, flush=True)
            peaks = [0] * len(gauges)


if __name__ == "__main__":
    _watch()
