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
from stillframe._adapters.lightning.early_stopping import EarlyStops
from stillframe._adapters.lightning.internals import (
    LOAD_LOADER_STATES,
    Internals,
    Patches,
    first_weights,
    is_a,
)
from stillframe._adapters.lightning.shards import placed_like
from stillframe._arrays.torch.ddp import gradient_orders
from stillframe._arrays.torch.fsdp import reshard_modules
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
        self._check_exactness = source.check_exactness
        self._saved: dict[str, Any] | None = None  # until the loop is back in its place
        self._sums: dict[str, Any] = {}  # of the metrics that have yet to be logged again
        self._gradient_order: Any = None
        self._early_stops = EarlyStops(trainer, patches)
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
        wrap(loop, "on_advance_start", self._enter_epoch)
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
        return {
            "in_epoch": self.in_epoch,
            "data": self._data.get(self.in_epoch),
            "metrics": dict(trainer.callback_metrics),
            "sums": sums if self.in_epoch else {},
            "gradients": self._gradients(),
            **self._early_stops.get(),
            "first_weights": [
                None if first.data_ptr() == live.data_ptr() else first.detach()
                for first, live in first_weights(trainer)
            ],
            "gradient_order": self._gradient_order and self._gradient_order.get(),
        }

    def _gradients(self) -> dict[str, Any]:
        """Those that are still being added up."""
        trainer, module = self._trainer, self._trainer.lightning_module
        waiting = [optimizer for optimizer in trainer.optimizers if optimizer not in self.stepped]
        if not waiting:
            return {}
        is_parallel = is_a(trainer.strategy, "ModelParallelStrategy")
        is_fsdp = is_parallel and reshard_modules(module.modules())
        unused = {which for o in waiting for group in parameter_ids(o) for which in group}
        parameters = module.named_parameters()
        found = {name: p.grad for name, p in parameters if id(p) in unused and p.grad is not None}
        if is_fsdp and module.automatic_optimization and not found:
            self._check_exactness(
                "a snapshot falls between optimizer steps, where FSDP2 keeps gradients to itself "
                "after set_requires_gradient_sync(False). Make val_check_interval a multiple of "
                "accumulate_grad_batches"
            )
        return found

    # ---- Restoring ----

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Just after the restore, while the random state is the snapshot's."""
        if saved := checkpoint.pop(OURS, None):
            states = checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])
            self._saved = saved | {
                "random": random_state.state(),
                "loaders": states,
                "step": checkpoint["global_step"],
                "epochs": checkpoint["loops"]["fit_loop"]["epoch_progress"],
            }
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
        self._early_stops.resume(saved)
        self._place(saved)

    def _place(self, saved: dict[str, Any]) -> None:
        """Within an epoch, the rest waits for that epoch's start."""
        saved["fits"] = self._data.fits(saved["data"], saved["in_epoch"])
        if not saved["in_epoch"]:
            if saved["fits"]:
                self._data.set_between_epochs(saved["data"], saved["loaders"])
            self._go_on(saved)

    def _enter_epoch(self, method: Method) -> None:
        """Some versions would announce and count a resumed epoch a second time."""
        trainer, saved = self._trainer, self._saved
        with Patches() as patches:
            for owner in (trainer.lightning_module, *trainer.callbacks) if saved else ():
                patches.set(owner, "on_train_epoch_start", lambda *_: None)
            method()
        if saved:
            trainer.fit_loop.epoch_progress.load_state_dict(saved["epochs"])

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
        self._internals.end_restart()
        if saved["gradients"] and saved["fits"]:
            for name, parameter in self._trainer.lightning_module.named_parameters():
                if name in saved["gradients"]:
                    parameter.grad = placed_like(parameter, saved["gradients"][name])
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
