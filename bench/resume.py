"""Kills the workload in mid-save, resumes it, and compares it with a run that was left alone."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import stillframe
import torch
import xxhash

from .progress import note
from .workload import Workload

STEPS, EVERY, KILLED_AFTER = 12, 4, 9


def _digest(workload: Workload) -> str:
    digest = xxhash.xxh3_128()
    for tensor in workload.tensors().values():
        digest.update(tensor.cpu().numpy().tobytes() if tensor.ndim == 0 else tensor.cpu().numpy())
    return digest.hexdigest()


def _train(mode: str, location: str) -> None:
    torch.use_deterministic_algorithms(True)
    workload = Workload()
    done = 0
    if mode == "alone":
        for _ in range(STEPS):
            workload.train_step()
    else:
        with stillframe.Checkpointer(location, workload.state, every=EVERY, keep=1) as ckpt:
            done = ckpt.restore()
            for step in range(done + 1, STEPS + 1):
                workload.train_step()
                ckpt.step(step)
                if mode == "killed" and step == KILLED_AFTER:
                    os.kill(os.getpid(), signal.SIGKILL)
    print(done, _digest(workload))


def kill_and_resume(directory: Path) -> str:
    def run(mode: str, status: int) -> list[str]:
        result = subprocess.run(
            [sys.executable, "-m", __name__, mode, directory / "resume"],
            env=os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
            stdout=subprocess.PIPE,
            text=True,
        )
        if result.returncode != status:
            raise RuntimeError(f"the {mode} run ended with status {result.returncode}")
        note(f"the {mode} run has ended")
        return result.stdout.split()

    _, expected = run("alone", 0)
    run("killed", -signal.SIGKILL)
    resumed_from, found = run("resumed", 0)
    shutil.rmtree(directory / "resume")
    if found != expected or resumed_from == "0":
        raise RuntimeError(f"resumed from step {resumed_from} to {found}, not to {expected}")
    return (
        f"Killed after step {KILLED_AFTER} and resumed from step {resumed_from}: at step {STEPS} "
        f"the state has the same bits as in a run that never saved ({found})."
    )


if __name__ == "__main__":
    _train(*sys.argv[1:])
