"""What a save costs under Hugging Face's Trainer: stillframe's, and Trainer's own.

Time lost is as in loop.py: a save and the steps until it is durable, less what as many steps
take on either side.
"""

import gc
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import stillframe.transformers
from bench.harness.loop import Row
from bench.harness.options import Options
from bench.harness.progress import keep
from bench.harness.workload import Workload

SAVE_STEPS = 10**6
# No round starts after these, which keeps the part under 150 s on an H100.
STILLFRAME_SECONDS, OWN_SECONDS = 65, 20


class _Director(TrainerCallback):
    """Has Trainer save when a round is ready, by moving its count to the next save_steps."""

    def __init__(self, trainer: Trainer, rows: list[Row], seconds: float) -> None:
        self.trainer, self.checkpointer = trainer, None
        self.stats: dict[str, Any] = {}
        self.script = self._rounds(rows, time.monotonic() + seconds)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.checkpointer = getattr(self.trainer, "checkpointer", None)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Asking here, while the GPU has the update queued, costs the loop nothing."""
        if self.checkpointer:
            self.stats = self.checkpointer.stats()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        next(self.script)

    def _rounds(self, rows: list[Row], deadline: float) -> Iterator[None]:
        yield from self._step_seconds(8)
        for number, row in enumerate(rows):
            if number > 1 and time.monotonic() > deadline:
                break
            yield from self._step_seconds(2)
            before = yield from self._step_seconds(6)
            window = yield from self._window()
            after = yield from self._step_seconds(6)
            row.add_window(window, (before + after) / 2)
            if self.stats:
                row.durable.append(self.stats["durable_seconds"])
        self.trainer.control.should_training_stop = True
        yield

    def _step_seconds(self, steps: int) -> Generator[None, None, float]:
        start = time.perf_counter()
        for _ in range(steps):
            yield
        return (time.perf_counter() - start) / steps

    def _window(self) -> Generator[None, None, list[float]]:
        state, times = self.trainer.state, []
        step = state.global_step = (state.global_step // SAVE_STEPS + 1) * SAVE_STEPS
        self.trainer.control.should_save = True
        while not times or (self.stats and self.stats["durable_step"] != step):
            if self.stats.get("dropped") or self.stats.get("failed"):
                raise RuntimeError(f"a snapshot was lost: {self.stats}")
            times.append((yield from self._step_seconds(1)))
        # One more, to count what follows a commit, such as pruning.
        return [*times, (yield from self._step_seconds(1))]


def _train(options: Options, rows: list[Row], attached: bool) -> None:
    """Each of `rows` gets one save."""
    workload = Workload(options.shape)
    size, length = workload.batch
    tokens = torch.randint(workload.model.config.vocab_size, (64, length))
    with tempfile.TemporaryDirectory(dir=options.directory) as output:
        arguments = TrainingArguments(
            output,
            per_device_train_batch_size=size,
            bf16=workload.gpu,
            use_cpu=not workload.gpu,
            max_steps=1000 * SAVE_STEPS,
            save_steps=SAVE_STEPS,
            save_total_limit=1,
            logging_strategy="no",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = Trainer(
            workload.model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens] * 1000,
            optimizers=(workload.optim, None),
        )
        trainer.remove_callback(PrinterCallback)
        seconds = STILLFRAME_SECONDS if attached else OWN_SECONDS
        trainer.add_callback(_Director(trainer, rows, seconds))
        if attached:
            stillframe.transformers.attach(trainer, Path(output, "snapshots"))
        trainer.train()


def measure_trainer(options: Options) -> list[Row]:
    warm, first = Row("stillframe under Trainer"), Row("stillframe under Trainer, first")
    _train(options, [first] + [warm] * options.rounds, attached=True)
    keep([warm, first])
    gc.collect()
    torch.cuda.empty_cache()
    own = Row("Trainer's own checkpoint, no fsync")
    _train(options, [own] * min(options.rounds, 3), attached=False)
    return [warm, first, own]
