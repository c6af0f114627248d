"""One call of Trainer.train(): where it resumes, and when it snapshots.

The Checkpointer is told of each step once, after its logging and evaluation. An epoch's last
step waits for the epoch's own, so that nothing is left to do for it after a resume.
"""

from contextlib import ExitStack, closing, nullcontext
from types import SimpleNamespace
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback

from stillframe._adapters.accelerate.internals import inner_optimizer, require, unknown_version
from stillframe._adapters.accelerate.position import Pass, Position
from stillframe._adapters.resume_argument import ResumeArgument
from stillframe._adapters.transformers.internals import COUNTERS, HOOKS, LOSS, bypassed
from stillframe._adapters.transformers.progress import Progress
from stillframe._arrays.torch.loaders.position import resting_workers
from stillframe._arrays.torch.script.record import Script
from stillframe._arrays.torch.unfinished_step import forget_unfinished_step
from stillframe._binding import arguments, native
from stillframe._binding.errors import MismatchError, NotFoundError, warn
from stillframe._core import random_state
from stillframe._core.checkpointer import Checkpointer
from stillframe._core.functions import snapshots
from stillframe._core.origin import Origin
from stillframe._core.outlines import Outlines
from stillframe._core.reader import Reader
from stillframe._core.restore import Restore
from stillframe._core.source import StateSource

_BEST = "best"
_NEVER = 2**62


class _TrainerSource(StateSource):
    stores_last_step = checks_positions = False


class _Events(TrainerCallback):  # type: ignore[misc]
    def __init__(self, run: "Run") -> None:
        self._run = run

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._run.begin()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._run.check_step()


class Run:
    """Stands in for the Trainer's HOOKS until `stack` unwinds."""

    def __init__(
        self,
        trainer: Any,
        location: arguments.Location,
        options: dict[str, Any],
        stack: ExitStack,
        gone: Any,
        argument: ResumeArgument,
        origin: Origin | None,
        skip: list[str],
    ) -> None:
        """`options` are shared with later runs. `gone` is a named checkpoint that is missing."""
        self._trainer, self._location, self._options = trainer, location, options
        self._stack, self._gone, self._argument, self._origin = stack, gone, argument, origin
        self._skip = skip
        self._own = SimpleNamespace(**{hook: getattr(trainer, HOOKS[hook][0]) for hook in HOOKS})
        self._loader = self._prepared = self._random = None
        self._in_epoch = False
        self._step = 0  # the latest that Trainer has finished
        self._reported = 0  # the latest that the Checkpointer has been told of
        self._mark: Pass | None = None  # the data position at this epoch's latest step
        self._asked = False  # whether Trainer wants that one saved
        self._unsaved = False  # whether the store may lack it
        for hook, (name, _) in HOOKS.items():
            self._set(trainer, name, getattr(self, hook))
        events = _Events(self)
        trainer.add_callback(events)
        stack.callback(trainer.remove_callback, events)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        """For the length of this run."""
        own = vars(owner)
        if name in own:
            self._stack.callback(own.__setitem__, name, own[name])
        else:
            self._stack.callback(own.pop, name)
        own[name] = value

    # ---- Starting ----

    def see_loader(self, args: Any, dataloader: Any) -> Any:
        self._loader = dataloader
        return self._own.see_loader(args, dataloader)

    def start(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """The first epoch, and its batches that are done. Those are in the snapshot, whose
        restore needs the optimizer, so that is made here and not afterwards."""
        if self._loader is None:
            raise bypassed("see_loader")
        trainer = self._trainer
        start = self._own.start(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        # Trainer takes these from its own checkpoint, and a later resume from a snapshot would not.
        trainer.state.compute_steps(trainer.args, max_steps)
        self._prepared = self._own.prepare(max_steps, self._loader, checkpoint)
        self._open(self._prepared[1], steps_per_epoch)
        if checkpoint:
            self._source.starts_from = f"Trainer's checkpoint {checkpoint}"
        self._ckpt.restore(skip=self._skip)
        self._source.script.before_start_hooks()
        forget_unfinished_step([self._source.state["optim"], trainer.accelerator.scaler])
        self._step = self._reported = trainer.state.global_step
        if not self._ckpt.resumed:
            if self._gone:
                raise NotFoundError(
                    f"{self._gone} is no folder, and the run in {self._name} has no snapshot to "
                    "resume from. Check resume_from_checkpoint, or leave it out"
                )
            if checkpoint:
                self._own.load_optimizer(checkpoint)
            self._progress.epoch, batches = start
            if batches:
                self._position.continue_at(*start)
            return self._progress.epoch, batches

        saved = None if self._source.is_from_origin else self._progress.saved_argument
        self._argument.check(saved, "resume_from_checkpoint", f"step {self._step} of {self._name}")
        self._random = random_state.state()
        self._check_best()
        if checkpoint and saved is None:
            self._warn(f"step {self._step} of {self._name} is resumed, and not {checkpoint}")
        if self._has_finished(max_steps, epochs):
            self._warn(
                f"the run in {self._name} finished at step {self._step}, so nothing is trained. To "
                "start over, pass fresh=True or another location"
            )
            return epochs, 0
        return self._place(steps_per_epoch)

    def load_optimizer(self, checkpoint: str | None) -> None:
        """Not yet: the Checkpointer must first see them as the script has built them."""

    def _open(self, loader: Any, steps_per_epoch: int) -> None:
        trainer, args = self._trainer, self._trainer.args
        self._position = Position(loader)
        shape = {
            "batches in an epoch": self._position.length,
            "batch size": args.train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "number of ranks": args.world_size,
        }
        self._progress = Progress(trainer, shape, self._argument)
        state = {
            "model": trainer.model,
            "optim": inner_optimizer(trainer.optimizer),
            "sched": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": self._position,
            "trainer": self._progress,
        }
        state = {name: part for name, part in state.items() if part is not None}
        self._source = _TrainerSource(state, self._origin)
        periods = {"steps": int(trainer.state.save_steps), "epoch": steps_per_epoch}
        schedule = {} if "every" in self._options else {"keep": None}
        if (args.save_total_limit or 0) > 0:
            schedule["keep"] = args.save_total_limit
        every = self._options.get("every", periods.get(args.save_strategy.value) or _NEVER)
        self._every_steps, _ = arguments.every(every)
        options: dict[str, Any] = schedule | self._options | {"every": every}
        self._ckpt = trainer.checkpointer = Checkpointer(self._location, self._source, **options)
        self._stack.callback(self._use_up_fresh)
        self._stack.enter_context(self._ckpt)
        # The program may change its directory before the best model is loaded.
        self._path = arguments.canonical(arguments.location(self._location))
        self._name = self._path.decode(errors="replace")

    def _use_up_fresh(self) -> None:
        """Or train() after a Ctrl-C would count from step 0, on weights that are trained."""
        if self._ckpt.stats()["committed"]:
            self._options["fresh"] = False

    def _place(self, steps_per_epoch: int) -> tuple[int, int]:
        progress, position = self._progress, self._position
        if self._trainer.args.ignore_data_skip:
            position.end_pass()
            progress.epoch = self._step // steps_per_epoch
            return progress.epoch, 0
        for name, value in progress.shape.items():
            if value != (saved := progress.saved_shape.get(name)):
                raise MismatchError(
                    f"the {name} is {value} here, and {saved} in step {self._step} of "
                    f"{self._name}, so the data position has lost its meaning. Set it as it was, "
                    "or start the epoch again with ignore_data_skip=True"
                )
        if position.change:
            raise MismatchError(
                f"the training loader {position.change} of step {self._step}. Build it as it was, "
                "or start the epoch again with ignore_data_skip=True"
            )
        return progress.epoch, position.current.batches if position.current else 0

    def _has_finished(self, max_steps: int, epochs: int) -> bool:
        progress, args = self._progress, self._trainer.args
        # With larger batches the epochs have fewer steps, which an unfinished run may have passed.
        steps_count = args.max_steps > 0 or args.ignore_data_skip or progress.epoch >= epochs
        steps_count |= progress.shape == progress.saved_shape
        return (steps_count and self._step >= max_steps) or self._has_stopped_early()

    def _has_stopped_early(self) -> bool:
        """Any other callback's stop may be a time limit, after which the run is to go on."""
        return any(
            callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )

    def _check_best(self) -> None:
        best, state = self._progress.best, self._trainer.state
        if state.best_metric is not None and self._progress.has_other_metric:
            self._warn(
                "the metric for the best model has changed, so the evaluations to come decide"
            )
        elif best is None or (best, _BEST) in (
            (row.step, row.tag) for row in snapshots(self._path)
        ):
            return
        else:
            self._warn(
                f'step {best} of {self._name} was the best, and has lost the tag "{_BEST}" or is '
                "gone. The best model is chosen from the evaluations to come"
            )
        self._progress.best = state.best_metric = state.best_global_step = None

    def prepare(self, *_: Any) -> Any:
        if not self._prepared:
            raise bypassed("start")
        return self._prepared

    def begin(self) -> None:
        """After the other callbacks' on_train_begin."""
        if not self._prepared:
            raise bypassed("start")
        require("transformers", self._trainer, (*COUNTERS, LOSS))
        self._progress.begin()
        self._source.script.after_start_hooks()
        self._source.script.before_start_hooks()
        if self._ckpt.resumed:
            self._set(self._trainer.args, "eval_on_start", False)
            random_state.set_state(self._random)

    # ---- Training ----

    def run_epoch(self, *, epoch: int, resume_from_checkpoint: str | None, **others: Any) -> Any:
        if self._ckpt.resumed and self._position.is_pending:
            # This epoch's on_epoch_begin had had its effect before the snapshot.
            self._source.script.undo_hooks()
            random_state.set_state(self._random)
            # Trainer starts in mid-epoch only if it has been given some checkpoint.
            resume_from_checkpoint = self._name
        self._progress.epoch, self._in_epoch = epoch, True
        self._mark = self._position.mark()
        return self._own.run_epoch(
            epoch=epoch, resume_from_checkpoint=resume_from_checkpoint, **others
        )

    def skip_batches(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def get_eval_loader(self, *arguments: Any, **named: Any) -> Any:
        """Persistent workers must be followed before they start."""
        loader = self._own.get_eval_loader(*arguments, **named)
        resting_workers(loader)
        return loader

    def load_random_state(self, checkpoint: str | None) -> None:
        if not self._ckpt.resumed:
            self._own.load_random_state(checkpoint)

    def check_step(self) -> None:
        if not self._in_epoch:
            raise bypassed("run_epoch")
        if self._position.is_pending:
            raise unknown_version("transformers", "this Trainer's loop reads another loader")
        if self._step != self._trainer.state.global_step:
            raise bypassed("end_step")

    def save_checkpoint(self, *_: Any, **__: Any) -> None:
        state = self._trainer.state
        by_steps = self._trainer.args.save_strategy == "steps" and state.save_steps > 0
        replaced = "every" in self._options and by_steps
        self._asked |= not (replaced and state.global_step % state.save_steps == 0)

    def end_step(self, *arguments: Any, **named: Any) -> None:
        """Trainer calls it after each step, and once more after each epoch."""
        self._own.end_step(*arguments, **named)
        trainer, position = self._trainer, self._position
        stops = trainer.control.should_training_stop
        is_through = (
            trainer.control.should_epoch_stop
            or not position.current
            or position.current.batches == position.length
        )
        if self._step != trainer.state.global_step:
            self._step, self._unsaved = trainer.state.global_step, True
            self._mark = position.mark()
            if stops and not is_through:
                self._note()
            if is_through or stops:
                return
        elif stops and not trainer.accelerator.sync_gradients:
            # A callback has stopped it between two batches of a step, which is to be made again.
            position.go_back_to(self._mark)
        elif is_through or not stops:
            self._progress.epoch += 1
            position.end_pass()
            self._source.last_step.forget()
        with self._source.as_at_last_step() if stops and self._is_noted else nullcontext():
            self._snapshot(is_last=stops)
        if trainer.args.gradient_accumulation_steps > 1:
            self._note()

    def _note(self) -> None:
        """A stop in mid-epoch is followed by hooks and batches that a run which goes on lacks."""
        self._source.note_step(self._step, {"model": self._trainer.model})

    @property
    def _is_noted(self) -> bool:
        return self._source.last_step.step == self._step

    def _snapshot(self, is_last: bool) -> None:
        trainer, step = self._trainer, self._step
        asked, self._asked = self._asked, False
        is_new, self._reported = step != self._reported, step
        is_best = trainer.state.best_global_step == step != self._progress.best
        is_due = is_new and self._every_steps != native.AUTO and step % self._every_steps == 0
        if is_best and (asked or trainer.args.load_best_model_at_end or "every" in self._options):
            # Trainer would load that folder, if an earlier job of its own left one.
            self._progress.best, trainer.state.best_model_checkpoint = step, None
            self._ckpt.save(step, tag=_BEST)
        elif (asked and not is_due) or (is_last and self._unsaved and self._saves_at_all()):
            self._ckpt.save(step, tag=_BEST if step == self._progress.best else None)
        else:
            self._ckpt.step(step)
            return
        self._unsaved = False

    def _saves_at_all(self) -> bool:
        return self._trainer.args.save_strategy != "no" or "every" in self._options

    # ---- Ending ----

    def finish(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        if self._unsaved:
            self._snapshot(is_last=True)
        self._ckpt.close()
        if self._trainer.args.load_best_model_at_end and self._progress.best is not None:
            self._load_model(self._progress.best)
        start_time -= self._progress.earlier_seconds
        return self._own.finish(trial, num_train_samples, start_time)

    def _load_model(self, step: int) -> None:
        """In place. restore() would tell `stillframe run` that the job has gone back there."""
        args, model = self._trainer.args, {"model": self._trainer.model}
        script = Script(self._path, Outlines())
        script.look(model)
        with closing(Reader(self._path, step, None)) as reader:
            reader.read_newest_intact(
                lambda reading: Restore(reading, model, [], script, resumes=False),
                args.process_index,
                args.world_size,
            ).apply()

    def _warn(self, message: str) -> None:
        if self._trainer.is_world_process_zero():
            warn(message)
