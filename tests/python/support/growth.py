"""Measures what a process or a store holds, and checks that it does not grow."""

import os
from contextlib import suppress
from pathlib import Path
from statistics import median

MIB = 2**20
# How far a median may rise. What leaks once for each fault of a soak rises by far more.
SLACK = {
    "private bytes": 4 * MIB,
    "shared bytes": 4 * MIB,
    "descriptors": 4,
    "threads": 3,
    "descendants": 1,
    "snapshots": 3,
    "other files": 12,
    "uploads": 2,
}


def _shared_bytes(pid):
    """What its memfds hold, whether or not it has mapped them."""
    blocks = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(path).startswith("/memfd:"):
                found = path.stat()
                blocks[found.st_ino] = found.st_blocks
    return 512 * sum(blocks.values())


def usage_of(pid):
    with open(f"/proc/{pid}/status") as lines:
        status = dict(line.split(":", 1) for line in lines)
    mapped_bytes = 1024 * int(status["RssShmem"].split()[0])
    return {
        "private bytes": 1024 * int(status["RssAnon"].split()[0]),
        "shared bytes": max(mapped_bytes, _shared_bytes(pid)),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
    }


def census_of(paths):
    """The other files are markers, reused data, those being written, and any leftovers."""
    commits = tuple(path.removesuffix("commit.sf") for path in paths if path.endswith("commit.sf"))
    return {
        "snapshots": len(commits),
        "other files": sum(not path.startswith(commits) for path in paths),
    }


def growth_in(name, samples):
    """What rose too far from the second quarter to the last. The first is for warming up."""
    quarter, grown = len(samples) // 4, []
    assert quarter >= 5, f"{name} was sampled only {len(samples)} times"
    for measure in samples[0]:
        before, after = (
            median(sample[measure] for sample in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        print(line := f"{name}: {measure} went from {before:.0f} to {after:.0f}")
        grown += [line] * (after - before > SLACK[measure])
    return grown
