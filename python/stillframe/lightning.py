"""A callback that snapshots and resumes a Lightning Trainer. See docs/guides/lightning.md."""

import importlib
import importlib.util
import inspect
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

from stillframe._adapters.figures import figures
from stillframe._adapters.lightning.checkpoint import LightningSource
from stillframe._adapters.lightning.fits import EarlierFit, ending_of
from stillframe._adapters.lightning.internals import (
    Internals,
    Patches,
    check_version,
    claim_paths,
    is_tuning,
)
from stillframe._adapters.lightning.loop import FitLoop
from stillframe._adapters.lightning.paths import BEST, OUR_PATHS, claim, refuse_run
from stillframe._adapters.lightning.strategies import check_strategy
from stillframe._adapters.resume_argument import ResumeArgument
from stillframe._arrays.torch.unfinished_step import forget_unfinished_step
from stillframe._binding import arguments, native
from stillframe._binding.errors import Error, NotFoundError, UsageError, warn
from stillframe._core.checkpointer import Checkpointer, check_options
from stillframe._core.origin import ORIGIN_OPTIONS, origin_of_adapter

__all__ = ["Checkpoint"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _packages() -> list[str]:
    """Lightning comes under two names. Those that the program uses, or else one that it could."""
    installed = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not installed:
        raise ImportError("stillframe.lightning needs Lightning. Run: pip install lightning")
    return [name for name in installed if name in sys.modules] or installed[:1]


_BASES = [importlib.import_module(f"{name}.callbacks").Checkpoint for name in _packages()]


class Checkpoint(*_BASES):  # type: ignore[misc]
    """Takes the place of ModelCheckpoint. `options` are those of stillframe.Checkpointer.

    With `monitor`, the snapshot at which that metric was lowest, or highest, is kept as "best".
    With `start_from`, a new run is a branch of the run there.
    """

    def __init__(
        self,
        location: arguments.Location,
        *,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        start_from: arguments.Location | None = None,
        start_step: int | None = None,
        start_tag: str | None = None,
        skip: Iterable[str] = (),
        **options: Any,
    ) -> None:
        self._name = native.text(arguments.location(location))
        if mode not in ("min", "max"):
            raise UsageError(f'mode is {mode!r}. Give "min" or "max"')
        check_options("Checkpoint", options, ["monitor", "mode", *ORIGIN_OPTIONS], ["distributed"])
        self._skip = arguments.paths("skip", skip)
        self._origin = origin_of_adapter(start_from, start_step, start_tag, self._skip)
        self.monitor, self.mode = monitor, mode
        self.best_model_score: float | None = None
        self._location, self._options = location, options
        self._checkpointer: Checkpointer | None = None
        self._loop: FitLoop | None = None
        self._patches = Patches()
        self._restoring = Patches()  # only until then, since tuners load files of their own later
        self._stats: dict[str, Any] = {}
        self._validated = self._ever_validated = False
        self._resumes = False  # whether Lightning is restoring a fit from this run
        self._fitted: int | None = None  # the module's id, if the latest fit() came to its end
        self._fits: list[dict[str, Any]] = []  # how each fit() that has ended did so

    def stats(self) -> dict[str, Any]:
        """Checkpointer.stats(), of the latest fit()."""
        return self._checkpointer.stats() if self._checkpointer else dict(self._stats)

    # ---- Lightning's hooks ----

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "best": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A file's score has no snapshot here, and that of a step being evaluated may be beaten.
        judged_alike = (state_dict["monitor"], state_dict["mode"]) == (self.monitor, self.mode)
        if self._resumes and judged_alike:
            self.best_model_score = state_dict["best"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)
        if trainer.fast_dev_run or is_tuning(trainer):
            return
        check_version(trainer)
        check_strategy(trainer.strategy)
        takes = inspect.signature(pl_module.training_step).parameters
        if stage == "fit" and "dataloader_iter" in takes:
            raise UsageError(
                "training_step() takes dataloader_iter, which hides the position in the data. "
                "Have it take the batch"
            )
        loaded = False

        def resume_start(method: Callable[..., None], path: Any = None, **options: Any) -> None:
            nonlocal loaded
            # Lightning's tuners come here later, with files of their own.
            found = None if loaded else self._load(trainer, path)
            loaded = True
            with Patches() as patches:
                if found:
                    path, checkpoint = found
                    patches.set(trainer.strategy, "load_checkpoint", lambda *a, **k: checkpoint)
                try:
                    method(path, **options)
                except Exception:
                    if not found:
                        refuse_run(path)
                    raise

        self._patches.wrap(Internals(trainer).connector, "resume_start", resume_start)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's handler would exit before the snapshot, and runs a collective of its own.
        before = Internals(trainer).signal_handlers.get(signal.SIGTERM)
        wanted = self._checkpointer and arguments.flag(
            "preemption", self._options.get("preemption", True)
        )
        if wanted and before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._loop:
            self._loop.note_step(optimizer)

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        """Not through self.log(), whose values become part of the run, and are sent to the GPU."""
        if not (self._checkpointer and trainer.loggers and trainer.is_global_zero):
            return
        fit = Internals(trainer)
        is_due = fit.is_time_to_log and not fit.should_accumulate()
        if is_due and (found := figures(self._checkpointer)):
            for logger in trainer.loggers:
                logger.log_metrics(dict(found), step=fit.logged_step)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop and not trainer.sanity_checking:
            self._validated = self._ever_validated = True

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._loop and (trainer.validating or trainer.sanity_checking):
            self._loop.abandon_validation()
        try:
            with _heeding_ctrl_c(isinstance(exception, KeyboardInterrupt)):
                self._close(exception)
        except Error as error:  # which would hide the exception, and cut Lightning's cleanup short
            warn(str(error))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)
        if stage == "fit" and not is_tuning(trainer):
            self._fitted = id(pl_module)
            self._fits.append(ending_of(trainer))

    # ---- Loading and saving ----

    def _load(self, trainer: Any, path: Any) -> tuple[str | None, Any] | None:
        """What to call the snapshot, and its checkpoint. None leaves `path` to Lightning."""
        named = OUR_PATHS.fullmatch(path) if isinstance(path, str) else None
        fitting = trainer.state.fn == "fit"
        if not (fitting or named):
            return None
        step = int(named[1]) if named and named[1] else None
        tag = BEST if path == BEST and self.monitor else None
        options = self._options if fitting else self._options | {"fresh": False}
        module = trainer.lightning_module
        # Lightning makes new optimizers for each fit(), which is no way to go on after a failure.
        may_go_on = fitting and path is None and self._fitted == id(module)
        source = LightningSource(trainer, self._skip if fitting else [], may_go_on=may_go_on)
        if path and not named:
            source.starts_from = f"Lightning's checkpoint {path}"
        if fitting and self._origin:
            if path and not named:
                raise UsageError("start_from and ckpt_path each name a start. Leave one out")
            source.origin = self._origin
        if fitting and not named:
            source.is_of_later_fit = lambda saved: EarlierFit(trainer, saved, self._fits).has_ended
        options = {"meta": dict(module.hparams) or None} | options
        checkpointer = self._checkpointer = Checkpointer(self._location, source, **options)
        argument = ResumeArgument(None if named else path, bool(path and not named))
        checkpointer.restore(step, tag=tag)
        checkpoint = source.take_loaded()
        if checkpoint is not None and source.is_of_later_fit(checkpoint):
            checkpoint, self._checkpointer = source.under_live_names(checkpoint), None
            checkpointer.close()
            self._patches.wrap(trainer.strategy, "load_model_state_dict", source.load_weights)
            earlier = EarlierFit(trainer, checkpoint, self._fits)
            return earlier.pass_over(checkpoint, self._name, self._patches)
        began = None if source.is_from_origin else source.began_with
        if checkpoint is not None:
            self._restore_through(source, trainer)
        if fitting:
            self._fitted = None
            forget_unfinished_step([getattr(trainer.precision_plugin, "scaler", None)])
            snapshot = partial(self._snapshot, trainer)
            loop = FitLoop(source, self._patches, snapshot, lambda: self in trainer.callbacks)
            self._loop = loop
            source.additions = lambda: (
                loop.get() | {"began_with": argument.record, "earlier_fits": self._fits}
            )
        else:
            self._checkpointer = None
            checkpointer.close()
        self._patches.wrap(trainer.strategy, "setup", _followed_by(source.after_setup))
        if checkpoint is None:
            argument.check(began, "ckpt_path", self._name)
            if named and (path != "last" or not fitting):
                raise NotFoundError(
                    f"ckpt_path is {path!r}, and {self._name} has no snapshot. Check the "
                    "location, or fit first"
                )
            return (None, None) if named else None
        name = f"step {checkpoint['global_step']} of {self._name}"
        argument.check(began, "ckpt_path", name)
        if path and not named and began is None and trainer.is_global_zero:
            warn(f"resuming from {name}, not from {path}. To start from that, pass fresh=True")
        if not path and trainer.global_step > checkpoint["global_step"] and trainer.is_global_zero:
            warn(f"going back from step {trainer.global_step}, which was not saved, to {name}")
        if self._loop:
            self._resumes = not source.is_from_origin
            self._loop.resume_from(checkpoint)
        return name, checkpoint

    def _restore_through(self, source: LightningSource, trainer: Any) -> None:
        """Lightning would load the optimizers by position, unchecked, over the script's changes."""
        connector, once = Internals(trainer).connector, self._restoring

        def restore_training_state(method: Callable[[], None]) -> None:
            try:
                method()
                source.restore_the_rest(Internals(trainer).loaded_checkpoint)
            finally:
                once.undo()

        once.wrap(trainer.strategy, "load_model_state_dict", source.load_weights)
        once.wrap(connector, "restore_training_state", restore_training_state)
        once.set(connector, "restore_optimizers_and_schedulers", lambda: None)

    def _snapshot(self, trainer: Any) -> None:
        checkpointer, loop = self._checkpointer, self._loop
        assert checkpointer and loop
        judged = self.monitor and (self._validated or loop.is_last or not loop.in_epoch)
        self._validated = False
        if judged and self._improves(trainer):
            checkpointer.save(trainer.global_step, tag=BEST)
        elif loop.is_last:
            checkpointer.save(trainer.global_step)
        elif loop.stepped:
            checkpointer.step(trainer.global_step)
        # By the end of an epoch with validation, all that is ever logged has been.
        expected = self._ever_validated or not trainer.enable_validation
        if judged and expected and not loop.in_epoch and trainer.is_global_zero:
            self._check_monitor(trainer.callback_metrics)

    def _improves(self, trainer: Any) -> bool:
        """Rank 0 decides for all."""
        metric = trainer.callback_metrics.get(self.monitor)
        score = trainer.strategy.broadcast(math.nan if metric is None else float(metric))
        sign, best = -1 if self.mode == "max" else 1, self.best_model_score
        if not math.isfinite(score) or (best is not None and sign * score >= sign * best):
            return False
        self.best_model_score = score
        return True

    def _check_monitor(self, metrics: dict[str, Any]) -> None:
        if self.monitor not in metrics:
            raise UsageError(
                f"monitor is {self.monitor!r}, which has not been logged. Call self.log() with "
                f"it, or name one of: {', '.join(metrics) or 'none yet'}"
            )

    def _close(self, failure: BaseException | None) -> None:
        checkpointer, loop = self._checkpointer, self._loop
        self._checkpointer = self._loop = None
        self._resumes = False
        self._patches.undo()
        self._restoring.undo()
        if loop:
            loop.close()
        if checkpointer:
            try:
                checkpointer.__exit__(type(failure) if failure else None, failure)
            finally:
                self._stats = checkpointer.stats()
                if self._stats["committed"]:
                    self._options = self._options | {"fresh": False}


def _followed_by(action: Callable[[], None]) -> Callable[..., None]:
    def wrapper(method: Callable[..., None], *arguments: Any) -> None:
        method(*arguments)
        action()

    return wrapper


@contextmanager
def _heeding_ctrl_c(was_pressed: bool) -> Iterator[None]:
    """Lightning ignores it after the first, but a second must end the wait for a store."""
    if not was_pressed or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


for _package in _packages():
    claim_paths(_package, partial(claim, Checkpoint))
