"""Runs each part in a process of its own, so that a crash, a hang or a leak harms no other."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from bench.harness.progress import KEPT_IN, keep, note, write_json

GRACE_SECONDS = 30


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _child(work: Callable[[], Any], mailbox: Path, limit_seconds: float) -> None:
    os.setpgid(0, 0)
    os.dup2(2, 1)  # stdout is for the tables
    threading.Thread(target=_end_with_parent, daemon=True).start()
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(limit_seconds - 1, 0.1))
    os.environ[KEPT_IN] = str(mailbox / "found")
    try:
        keep(work())
        failure = None
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and error.name:
            failure = f"{error.name} is not installed"
        else:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    write_json(mailbox / "failure", failure)
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)  # with its helpers, since a library's own way out may hang


def _members(group: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def _end_group(group: int) -> None:
    """Waits, so that their memory is free before the next part looks."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + GRACE_SECONDS
    while _members(group) and time.monotonic() < deadline:
        time.sleep(0.05)


def _describe_machine() -> dict[str, Any]:
    from bench.harness.workload import describe_machine

    return describe_machine()


class Isolation:
    def __init__(self) -> None:
        self.context = multiprocessing.get_context("forkserver")
        # PyTorch's shared memory takes a descriptor for each tensor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def prepare_for_training(self) -> dict[str, Any]:
        """Imports PyTorch once, in a process that the parts are forked from. Call it first."""
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA, once started, forbids forking
        self.context.set_forkserver_preload([f"{__package__}.workload"])
        machine, failure = self.run(_describe_machine, 300)
        if failure:
            note(f"each part will import PyTorch anew, since a forked one failed: {failure}")
            self.context = multiprocessing.get_context("spawn")
            machine, failure = self.run(_describe_machine, 300)
        if failure:
            sys.exit(f"cannot train: {failure}")
        return machine

    def run(self, work: Callable[[], Any], limit_seconds: float) -> tuple[Any, str | None]:
        """Returns what it found, as JSON gives it back, and why it failed. Either may be None."""
        with tempfile.TemporaryDirectory() as name:
            found, failure = Path(name, "found"), Path(name, "failure")
            child = self.context.Process(target=_child, args=(work, Path(name), limit_seconds))
            child.start()
            try:
                # Not join(), whose pipe a process that the child leaves behind may hold open.
                deadline = time.monotonic() + limit_seconds
                while child.is_alive() and time.monotonic() < deadline:
                    time.sleep(0.1)
                status = child.exitcode
            finally:
                _end_group(child.pid)
            if failure.exists():
                reason = json.loads(failure.read_text())
            elif status is None:
                reason = f"it had not ended after {limit_seconds:g} s"
            else:
                reason = f"its process ended with status {status}"
            return json.loads(found.read_text()) if found.exists() else None, reason
