"""What the drive alone can do: O_DIRECT from huge pages, with nothing else going on."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MIB, BLOCK_BYTES = 2**20, 4096
SETTINGS = ((1, 32 * MIB), (4, 16 * MIB), (16, 4 * MIB))  # threads, request size
TRIAL_SHARE, MOST_TRIAL_BYTES = 0.25, 2048 * MIB


def forget_cached(directory: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def transfer(path: Path, size_bytes: int, setting: tuple[int, int], *, write: bool) -> float:
    threads, request_bytes = setting
    size_bytes = -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES
    memory = mmap.mmap(-1, threads * request_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(len(memory)))
    offsets = iter(range(0, size_bytes, request_bytes))

    def work(thread: int) -> None:
        buffer = memoryview(memory)[thread * request_bytes :][:request_bytes]
        for offset in offsets:
            part = buffer[: size_bytes - offset]
            if (os.pwritev if write else os.preadv)(fd, [part], offset) != len(part):
                raise OSError(f"short transfer on {path}")

    start = time.perf_counter()
    fd = os.open(path, os.O_DIRECT | (os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY))
    if write:
        os.posix_fallocate(fd, 0, size_bytes)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    if write:
        os.fsync(fd)
    os.close(fd)
    return time.perf_counter() - start


class RawDisk:
    """Tries each setting on a part of the size, and then uses the fastest for each direction."""

    def __init__(self, directory: Path, size_bytes: int) -> None:
        self.path, self.size_bytes = directory / "raw", size_bytes
        trial_bytes = min(int(size_bytes * TRIAL_SHARE), MOST_TRIAL_BYTES)
        trials = {}
        for setting in SETTINGS:
            trials[setting] = [
                transfer(self.path, trial_bytes, setting, write=write) for write in (True, False)
            ]
            self.remove()
        self.write_setting = min(SETTINGS, key=lambda setting: trials[setting][0])
        self.read_setting = min(SETTINGS, key=lambda setting: trials[setting][1])
        self.trials = list(trials.values())

    def write(self) -> float:
        return transfer(self.path, self.size_bytes, self.write_setting, write=True)

    def read(self) -> float:
        return transfer(self.path, self.size_bytes, self.read_setting, write=False)

    def read_files(self, directory: Path) -> float:
        """A drive may read one file faster than another of the same size."""
        sizes = {path: path.stat().st_size for path in directory.rglob("*") if path.is_file()}
        return sum(
            transfer(path, size // BLOCK_BYTES * BLOCK_BYTES, self.read_setting, write=False)
            for path, size in sizes.items()
            if size >= MIB
        )

    def remove(self) -> None:
        self.path.unlink()
        os.sync()
