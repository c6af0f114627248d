"""Stops Lightning's fit loop where a snapshot is exact, and puts it back there.

Those places are after a batch and after an epoch, once all their hooks, validation and schedulers
have run. No callback is called there. Lightning's own rules for restarting are made for checkpoints
from within hooks, and skip or repeat some of that work, so they are turned off.
"""

from collections.abc import Callable
from typing import Any

import torch

from stillframe._adapters.lightning.checkpoint import OURS, LightningSource
from stillframe._adapters.lightning.data import DataPosition
from stillframe._adapters.lightning.internals import (
    LOAD_LOADER_STATES,
    Internals,
    Patches,
    first_weights,
    is_a,
)
from stillframe._arrays.torch.ddp import gradient_orders
from stillframe._arrays.torch.dtensor import is_dtensor
from stillframe._binding.errors import UsageError, warn
from stillframe._core import random_state
from stillframe._tree.encode import parameter_ids

Method = Callable[..., None]
# They set themselves up as an epoch starts, and come to no harm if it starts twice.
_EPOCH_WATCHERS = ("ProgressBar", "GradientAccumulationScheduler", "StochasticWeightAveraging")
_SUMS = ("value", "cumulated_batch_size")


class FitLoop:
    """Calls `pause` at each such place, and with it `get()` gives what Lightning leaves out."""

    def __init__(
        self,
        source: LightningSource,
        patches: Patches,
        pause: Callable[[], None],
        is_on: Callable[[], bool],
    ) -> None:
        trainer = self._trainer = source.trainer
        self._internals, self._script, self._pause = Internals(trainer), source.script, pause
        self._data = DataPosition(trainer, source.check_exactness)
        self._saved: dict[str, Any] | None = None  # until the loop is back in its place
        self._sums: dict[str, Any] = {}  # of the metrics that have yet to be logged again
        self._gradient_order: Any = None
        self._patience = [callback.patience for callback in trainer.early_stopping_callbacks]
        self.in_epoch = self.is_last = False
        # The optimizers that have stepped in this batch, and in the one that ended last
        self._stepping: list[Any] = []
        self.stepped: list[Any] = []

        def wrap(owner: Any, name: str, wrapper: Method) -> None:
            # Lightning's tuners run the loop too, with the callbacks put aside.
            patches.wrap(
                owner, name, lambda method, *a: wrapper(method, *a) if is_on() else method(*a)
            )

        loop = trainer.fit_loop
        wrap(loop, LOAD_LOADER_STATES, self._set_up_loaders)
        wrap(loop, "setup_data", lambda m: self._data.set_up_training(m, bool(self._saved)))
        validation = loop.epoch_loop.val_loop
        wrap(validation, "setup_data", lambda m: self._data.set_up_validation(m, bool(self._saved)))
        wrap(loop, "run", self._run)
        wrap(loop, "on_run_start", self._start)
        wrap(loop.epoch_loop, "reset", self._reset_epoch)
        wrap(loop.epoch_loop, "on_run_start", self._start_epoch)
        wrap(loop.epoch_loop, "on_advance_end", self._end_batch)
        wrap(loop, "on_advance_end", self._end_epoch)
        self._patches = patches

    def close(self) -> None:
        if self._gradient_order:
            self._gradient_order.close()

    def abandon_validation(self) -> None:
        """Or the next fit() would train with dropout off, and judge by this one's batches too."""
        self._internals.val_module_mode.restore(self._trainer.lightning_module)
        self._internals.val_results.reset()

    # ---- Saving ----

    def _set_up_loaders(self, method: Method) -> None:
        method()
        self._data.note_new_loaders(not self._saved and not self._trainer.global_step)

    def note_step(self, optimizer: Any) -> None:
        self._stepping.append(optimizer)

    def _end_batch(self, method: Method, fetcher: Any) -> None:
        method(fetcher)
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        self.stepped, self._stepping = self._stepping, []
        # An optimizer_step() of the module's own may pass the hook by.
        if (
            trainer.lightning_module.automatic_optimization
            and not self._internals.should_accumulate()
        ):
            self.stepped = trainer.optimizers
        self.in_epoch = not self._internals.has_read_all_batches()
        if self.in_epoch:
            self.is_last = loop.done
            self._pause()

    def _end_epoch(self, method: Method) -> None:
        method()
        trainer = self._trainer
        if not trainer.global_step and trainer.is_global_zero:
            warn(
                "an epoch has ended with global_step at 0, so there was no step to snapshot. Step "
                "the optimizers that self.optimizers() returns"
            )
        # An epoch that was cut short is saved as unfinished, so that a longer run finishes it.
        if not (self.in_epoch and self.is_last):
            self.in_epoch = False
            self.is_last = (
                trainer.should_stop
                or trainer.current_epoch == trainer.max_epochs
                or 0 <= trainer.max_steps <= trainer.global_step
            )
            self._pause()

    def get(self) -> dict[str, Any]:
        trainer = self._trainer
        sums = self._sums | {
            key: {name: getattr(metric, name) for name in _SUMS if hasattr(metric, name)}
            for key, metric in self._internals.results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        # Gradients that are still being added up
        waiting = [optimizer for optimizer in trainer.optimizers if optimizer not in self.stepped]
        unused = {which for o in waiting for group in parameter_ids(o) for which in group}
        parameters = trainer.lightning_module.named_parameters() if unused else ()
        return {
            "in_epoch": self.in_epoch,
            "data": self._data.get(self.in_epoch),
            "metrics": dict(trainer.callback_metrics),
            "sums": sums if self.in_epoch else {},
            "gradients": {
                name: p.grad for name, p in parameters if id(p) in unused and p.grad is not None
            },
            "patience": self._patience,
            "first_weights": [
                None if first.data_ptr() == live.data_ptr() else first.detach()
                for first, live in first_weights(trainer)
            ],
            "gradient_order": self._gradient_order and self._gradient_order.get(),
        }

    # ---- Restoring ----

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Just after the restore, while the random state is the snapshot's."""
        if saved := checkpoint.pop(OURS, None):
            states = checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])
            step = checkpoint["global_step"]
            self._saved = saved | {"random": random_state.state(), "loaders": states, "step": step}
            self._data.make_as_before(saved["data"])

    def _run(self, method: Method) -> None:
        method()
        # The run had finished, and the script may go on with another fit().
        if (saved := self._saved) and not saved["in_epoch"]:
            self._place(saved)

    def _start(self, method: Method) -> None:
        self._script.before_start_hooks()
        method()
        self._script.after_start_hooks()
        trainer, saved = self._trainer, self._saved
        if saved and trainer.global_step != saved["step"]:
            raise UsageError(
                f"step {saved['step']} was loaded, and the trainer is at {trainer.global_step}. "
                "LearningRateFinder and BatchSizeFinder undo a resume, so leave them out of it"
            )
        if trainer.world_size > 2:
            self._gradient_order = gradient_orders({"": trainer.lightning_module}).get("")
        if not saved:
            return
        for name, value in saved["metrics"].items():
            trainer.callback_metrics[name] = self._on_device(value)
        firsts = zip(first_weights(trainer), saved.get("first_weights", ()), strict=False)
        for (first, live), values in firsts:
            # On the CPU, going back leaves the copy and the live weight in the same memory.
            first.data = live.data if values is None else values.to(first.device)
        if self._gradient_order and saved["data"]["shape"]["ranks"] == trainer.world_size:
            self._gradient_order.play(saved["gradient_order"])
        self._keep_new_patience(saved.get("patience", ()))
        if any(map(_has_stopped, trainer.early_stopping_callbacks)):
            trainer.should_stop = True
            if trainer.is_global_zero:
                warn("this run has stopped early. To train on, leave EarlyStopping out")
        self._place(saved)

    def _place(self, saved: dict[str, Any]) -> None:
        """Within an epoch, the rest waits for that epoch's start."""
        saved["fits"] = self._data.fits(saved["data"], saved["in_epoch"])
        if not saved["in_epoch"]:
            if saved["fits"]:
                self._data.set_between_epochs(saved["data"], saved["loaders"])
            self._go_on(saved)

    def _keep_new_patience(self, earlier: list[int]) -> None:
        """EarlyStopping has loaded the old one with its state."""
        callbacks = self._trainer.early_stopping_callbacks
        for callback, before, now in zip(callbacks, earlier, self._patience, strict=False):
            if before != now:
                callback.patience = now
                if self._trainer.is_global_zero:
                    warn(f"the script has changed patience from {before} to {now}, and that holds")

    def _reset_epoch(self, method: Method) -> None:
        if not self._saved:
            self._sums.clear()
            method()

    def _start_epoch(self, method: Method, fetcher: Any) -> None:
        trainer, saved = self._trainer, self._saved
        if not saved:
            self._data.start_epoch(lambda: method(fetcher))
            return
        for callback in trainer.callbacks:
            if is_a(callback, *_EPOCH_WATCHERS):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if saved["fits"]:
            self._data.set_in_epoch(saved["data"], saved["loaders"])
            method(fetcher)
            self._sums = saved["sums"]
            if self._sums:
                self._patches.wrap(self._internals.results, "update_metrics", self._add)
            self._go_on(saved)
        else:
            self._go_on(saved)
            trainer.fit_loop.epoch_loop.reset()
            self._data.start_epoch(lambda: method(fetcher))

    def _go_on(self, saved: dict[str, Any]) -> None:
        loop = self._trainer.fit_loop
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        if saved["gradients"] and saved["fits"]:
            for name, parameter in self._trainer.lightning_module.named_parameters():
                if name in saved["gradients"]:
                    parameter.grad = _placed_like(parameter, saved["gradients"][name])
        random_state.set_state(saved["random"])
        self._saved = None

    def _add(self, method: Method, key: str, *arguments: Any) -> None:
        """Lightning makes a metric when it is first logged."""
        for name, value in self._sums.pop(key, {}).items():
            metric = self._internals.results[key]
            setattr(metric, name, value.to(getattr(metric, name).device))
        method(key, *arguments)

    def _on_device(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._trainer.strategy.root_device) if is_tensor else value


def _has_stopped(callback: Any) -> bool:
    reason = getattr(callback, "stopping_reason", None)
    return bool(callback.stopped_epoch or (reason and reason.value))


def _placed_like(parameter: Any, whole: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(type(parameter)):
        return whole.to(parameter.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
