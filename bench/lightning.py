"""What a save costs under Lightning's Trainer: stillframe's, and Lightning's own.

The rounds of training.py run in place of Lightning's epoch, with its loop's body as their step.
"""

import contextlib
import logging
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from stillframe.lightning import Checkpoint
from torch.utils.data import DataLoader

from .progress import note
from .savers import Saver
from .training import Row, measure_save
from .workload import Workload

EVERY = 10**6
# No round starts after these, which keeps the part under 150 s on an H100.
STILLFRAME_SECONDS, OWN_SECONDS = 45, 10


class _Finished(Exception):
    pass


class _Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.workload = Workload()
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

    def save(self) -> None:
        self.io = self.workload.trainer.strategy.checkpoint_io = AsyncCheckpointIO(
            TorchCheckpointIO()
        )
        super().save()
        self.written = self.io._executor.submit(lambda: None)

    def is_durable(self) -> bool:
        if self.written.done():
            self.io.teardown()  # raises what the write did
        return self.io._executor is None


def _measure(module: _Module, saver: Saver, rows: list[Row], seconds: float) -> None:
    """Each of `rows` gets one save."""
    deadline = time.monotonic() + seconds
    for row in rows:
        if row.lost and time.monotonic() > deadline:
            break
        measure_save(module, saver, row)
        note(f"{row.name} lost {row.lost[-1] * 1000:.1f} ms")
    saver.close()


def measure_lightning(directory: Path, rounds: int) -> list[Row]:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    module = _Module()
    trainer = lightning.Trainer(
        accelerator="cuda" if module.workload.gpu else "cpu",
        devices=1,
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
        for _ in range(8):
            module.train_step()
        saver = _Stillframe(module, directory / "lightning")
        _measure(module, saver, [rows[1]] + [rows[0]] * rounds, STILLFRAME_SECONDS)
        for kind in (_Own, _OwnAsync):
            rows.append(Row(kind.name))
            saver = kind(module, directory / "lightning")
            _measure(module, saver, rows[-1:] * min(rounds, 3), OWN_SECONDS)
        raise _Finished

    trainer.fit_loop.epoch_loop.run = epoch
    with contextlib.suppress(_Finished):
        trainer.fit(module)
    shutil.rmtree(directory / "lightning-run")
    return rows
