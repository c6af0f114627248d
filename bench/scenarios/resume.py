"""Kills the workload in mid-save, resumes it, and compares it with a run that was left alone."""

import multiprocessing
import os
import signal
from pathlib import Path

import torch
import xxhash

import stillframe
from bench.harness.options import Options
from bench.harness.progress import note
from bench.harness.shapes import Shape
from bench.harness.workload import Workload

DURABLE, CUT_OFF, STEPS = 2, 4, 6
PIECE_BYTES = 2**26


def _digest(workload: Workload) -> str:
    """Through one pinned buffer, since a copy to fresh pageable memory is many times slower."""
    digest = xxhash.xxh3_128()
    buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=workload.gpu)
    for tensor in workload.tensors().values():
        for piece in tensor.flatten().view(torch.uint8).split(PIECE_BYTES):
            digest.update(buffer[: len(piece)].copy_(piece).numpy())
    return digest.hexdigest()


def _train(mode: str, directory: Path, shape: Shape) -> None:
    torch.use_deterministic_algorithms(True)
    workload, done = Workload(shape), 0
    if mode != "alone":
        ckpt = stillframe.Checkpointer(directory / "run", workload.state, every=DURABLE, keep=1)
        done = ckpt.restore()
    for step in range(done + 1, STEPS + 1):
        workload.train_step()
        if mode == "killed":
            ckpt.step(step)  # at CUT_OFF, waits for the snapshot before
            if step == CUT_OFF + 1:
                os.kill(os.getpid(), signal.SIGKILL)
    (directory / mode).write_text(f"{done} {_digest(workload)}")


def measure_resume(options: Options) -> str:
    directory, shape = options.directory, options.shape
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    # This process has not started CUDA. If it could be forked with PyTorch loaded, so can the runs.
    forked = multiprocessing.get_start_method() == "forkserver"
    context = multiprocessing.get_context("fork" if forked else "spawn")
    for mode, status in (("alone", 0), ("killed", -signal.SIGKILL), ("resumed", 0)):
        run = context.Process(target=_train, args=(mode, directory, shape))
        run.start()
        run.join()
        if run.exitcode != status:
            raise RuntimeError(f"the {mode} run ended with status {run.exitcode}")
        note(f"the {mode} run has ended")
    _, expected = (directory / "alone").read_text().split()
    resumed_from, found = (directory / "resumed").read_text().split()
    if found != expected or resumed_from == "0":
        raise RuntimeError(f"resumed from step {resumed_from} to {found}, not to {expected}")
    return (
        f"\nKilled after step {CUT_OFF + 1} and resumed from step {resumed_from}: at step {STEPS} "
        f"the state has the same bits as in a run that never saved ({found})."
    )
