"""Reads what faulty_job.py has told, and tells it when to end."""

import json
import os
import subprocess
import sys
from pathlib import Path

from settings import SUPPORT

TORCHRUN = Path(sys.executable).with_name("torchrun")


def records_in(directory):
    log = directory / "log"
    return list(map(json.loads, log.read_text().split("\n")[:-1])) if log.exists() else []


def endings_in(directory):
    return {r["rank"]: (r["end"], r["digest"]) for r in records_in(directory) if "end" in r}


def first_of_each_rank(records, ranks, condition):
    """Or False, while some rank has none."""
    first = {r["rank"]: r for r in reversed(records) if condition(r)}
    return len(first) == ranks and [first[rank] for rank in range(ranks)]


def ask_to_end(directory, step=0):
    (directory / "next").write_text(str(step))
    (directory / "next").rename(directory / "last")


def undisturbed(kind, directory, last, ranks):
    """The endings of the same job with no Checkpointer."""
    (alone := directory / "alone").mkdir()
    (alone / "last").write_text(str(last))
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = [SUPPORT / "faulty_job.py", kind, "", alone]
    subprocess.run(
        [TORCHRUN, *where, f"--nproc-per-node={ranks}", *job],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    return endings_in(alone)
