"""What a save costs under Lightning's Trainer: stillframe's, and Lightning's own.

The rounds of loop.py run in place of Lightning's epoch, with its loop's body as their step.
"""

import contextlib
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader

from bench.harness.loop import Loop, Row
from bench.harness.options import Options
from bench.harness.progress import keep
from bench.harness.shapes import Shape
from bench.harness.workload import Workload
from bench.savers import Saver
from stillframe.lightning import Checkpoint

EVERY = 10**6
# No round starts after these, which keeps the part under 150 s on an H100.
STILLFRAME_SECONDS, OWN_SECONDS = 45, 10


class _Finished(Exception):
    pass


class _Module(lightning.LightningModule):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.workload = Workload(shape)
        self.model = self.workload.model
        self.before_update: Callable[[], None] = lambda: None

    def train_dataloader(self) -> DataLoader:
        size, length = self.workload.batch
        rows = torch.randint(self.model.config.vocab_size, (64, length))
        return DataLoader(list(rows) * 10_000, size, shuffle=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.workload.optim

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.before_update()

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        """As a progress bar does. So no queued work hides the snapshot's call."""
        outputs["loss"].item()

    def train_step(self, before_update: Callable[[], None] = lambda: None) -> None:
        self.before_update, loop = before_update, self.trainer.fit_loop
        loop.epoch_loop.advance(loop._data_fetcher)
        loop.epoch_loop.on_advance_end(loop._data_fetcher)


class _Stillframe(Saver):
    name = "stillframe under Lightning"

    def save(self) -> None:
        """Moves the count, so that the next step is one to snapshot."""
        trainer = self.workload.trainer
        self.step = (trainer.global_step // EVERY + 1) * EVERY
        progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = self.step - 1

    def is_durable(self) -> bool:
        stats = self.workload.trainer.checkpoint_callback.stats()
        if stats["dropped"] or stats["failed"]:
            raise RuntimeError(f"a snapshot was lost: {stats}")
        self.durable_seconds = stats["durable_seconds"]
        return stats["durable_step"] == self.step


class _Own(Saver):
    name = "Lightning's save_checkpoint, no fsync"

    def save(self) -> None:
        self.workload.trainer.save_checkpoint(self.directory / "own.ckpt", weights_only=False)


class _OwnAsync(_Own):
    name = "Lightning's AsyncCheckpointIO, no fsync"
    io: AsyncCheckpointIO | None = None

    def save(self) -> None:
        self.io = self.workload.trainer.strategy.checkpoint_io = AsyncCheckpointIO(
            TorchCheckpointIO()
        )
        super().save()
        self.written = self.io._executor.submit(lambda: None)

    def is_durable(self) -> bool:
        if self.io and self.written.done():
            self.io.teardown()  # raises what the write did
            self.io = None
        return not self.io


def _measure(loop: Loop, saver: Saver, rows: list[Row], seconds: float) -> None:
    """Each of `rows` gets one save."""
    deadline, loop.saver = time.monotonic() + seconds, saver
    for row in rows:
        if row.lost and time.monotonic() > deadline:
            break
        saver.clear()
        loop.save(row)


def measure_lightning(options: Options) -> list[Row]:
    directory, rounds = options.directory, options.rounds
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    module = _Module(options.shape)
    trainer = lightning.Trainer(
        accelerator="cuda" if module.workload.gpu else "cpu",
        devices=1,
        plugins=[LightningEnvironment()],  # its search for a cluster would start MPI
        precision="bf16-mixed" if module.workload.gpu else "32-true",
        callbacks=[Checkpoint(directory / "lightning-run", every=EVERY, keep=1)],
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = [Row(_Stillframe.name), Row(f"{_Stillframe.name}, first")]

    def epoch(fetcher: Any) -> None:
        trainer.fit_loop.epoch_loop.on_run_start(fetcher)
        loop = Loop(module)
        saver = _Stillframe(module, directory / "lightning")
        _measure(loop, saver, [rows[1]] + [rows[0]] * rounds, STILLFRAME_SECONDS)
        for kind in (_Own, _OwnAsync):
            keep(rows)
            rows.append(Row(kind.name))
            saver = kind(module, directory / "lightning")
            _measure(loop, saver, rows[-1:] * min(rounds, 3), OWN_SECONDS)
        keep(rows)
        raise _Finished

    trainer.strategy.teardown = lambda: None  # it would spend seconds moving the state to the host
    trainer.fit_loop.epoch_loop.run = epoch
    with contextlib.suppress(_Finished):
        trainer.fit(module)
    return rows
