"""One call of Trainer.train(): where it resumes, and when it snapshots.

The Checkpointer is told of each step once, after its logging and evaluation. An epoch's last
step waits for the epoch's own, so that nothing is left to do for it after a resume.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from transformers import EarlyStoppingCallback

from stillframe._adapters.accelerate.internals import require, unknown_version
from stillframe._adapters.accelerate.position import Pass, Position
from stillframe._adapters.resume_argument import ResumeArgument
from stillframe._adapters.transformers import internals
from stillframe._adapters.transformers.internals import COUNTERS, HOOKS, PREPARE, bypassed
from stillframe._adapters.transformers.logs import add_figures, cover_whole_run
from stillframe._adapters.transformers.placeholder import Placeholder
from stillframe._adapters.transformers.progress import Progress
from stillframe._adapters.transformers.stand_ins import StandIns
from stillframe._adapters.transformers.state import RestoredWeights, state_of
from stillframe._arrays.torch.loaders.position import resting_workers
from stillframe._arrays.torch.script.record import Script
from stillframe._arrays.torch.unfinished_step import forget_unfinished_step
from stillframe._binding import arguments, native
from stillframe._binding.errors import MismatchError, NotFoundError, UsageError, warn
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


@dataclass
class Attachment:
    """What attach() was given. Every call of train() shares it."""

    location: arguments.Location
    state: Mapping[str, Any]
    options: dict[str, Any]
    origin: Origin | None
    skip: list[str]


class Run:
    """Stands in for the Trainer's HOOKS, and follows its events, until `stack` unwinds."""

    def __init__(
        self, trainer: Any, given: Attachment, stack: ExitStack, gone: Any, argument: ResumeArgument
    ) -> None:
        """`gone` is a named checkpoint that is missing."""
        self._trainer, self._given, self._options = trainer, given, given.options
        self._stack, self._gone, self._argument = stack, gone, argument
        self._own = SimpleNamespace(**{hook: getattr(trainer, HOOKS[hook][0]) for hook in HOOKS})
        self._loader: Any = None
        self._random: Any = None  # the random state that the snapshot had
        self._checkpoint: str | None = None  # one of Trainer's own, which train() was given
        self._placeholder: Placeholder | None = None
        self._restored: RestoredWeights | None = None
        self._called: set[str] = set()  # of the hooks that come before training
        self._is_finished = False  # before this call
        self._step = 0  # the latest that Trainer has finished
        self._reported = 0  # the latest that the Checkpointer has been told of
        self._mark: Pass | None = None  # the data position at this epoch's latest step
        self._asked = False  # whether Trainer wants that one saved
        self._unsaved = False  # whether the store may lack it
        stand_ins = self._stand_ins = StandIns(stack)
        for hook, (name, _) in HOOKS.items():
            stand_ins.put(trainer, name, getattr(self, hook))
        # These go round all the callbacks, whatever their order.
        handler = trainer.callback_handler
        stand_ins.before(handler, "on_train_begin", self._check_start)
        stand_ins.after(handler, "on_train_begin", self._begin)
        stand_ins.after(handler, "on_epoch_begin", self._begin_epoch)
        stand_ins.after(handler, "on_step_begin", self._check_step)
        stand_ins.before(handler, "on_train_end", self._finish)

    # ---- Starting ----

    def loop(self, *arguments: Any, resume_from_checkpoint: str | None = None, **named: Any) -> Any:
        self._called.add("loop")
        if getattr(self._trainer, "checkpointer", None) and self._trainer.is_deepspeed_enabled:
            raise UsageError(
                "Trainer cannot train twice in one process under DeepSpeed. Start the script "
                "again, and it resumes from the newest snapshot"
            )
        folder = self._checkpoint = resume_from_checkpoint or None
        if not folder:
            self._placeholder = Placeholder(self._trainer)
            folder = self._stack.enter_context(self._placeholder)
            if self._trainer.is_deepspeed_enabled:
                self._stand_ins.put(*internals.engine_loader(), lambda *_, **__: None)
        return self._own.loop(*arguments, resume_from_checkpoint=folder, **named)

    def see_loader(self, args: Any, dataloader: Any, *others: Any, **named: Any) -> Any:
        self._called.add("see_loader")
        values = self._own.see_loader(args, dataloader, *others, **named)
        self._loader = dataloader
        self._epochs, self._steps_per_epoch, *_, self._max_steps = values
        return values

    def load_model(self, resume_from_checkpoint: str, *others: Any, **named: Any) -> None:
        if not self._placeholder or resume_from_checkpoint != self._placeholder.name:
            self._own.load_model(resume_from_checkpoint, *others, **named)

    def load_optimizer(self, checkpoint: str | None) -> None:
        """Not yet: the Checkpointer must first see them as the script has built them."""

    def start(self) -> None:
        """Trainer has read a checkpoint's state, and is about to work out where to begin."""
        self._require("loop", "see_loader")
        trainer = self._trainer
        if self._placeholder:
            self._placeholder.withdraw()
        else:
            self._own.start()
        # Trainer takes these from its own checkpoint, and a later resume from a snapshot would not.
        trainer.state.compute_steps(trainer.args, self._max_steps)
        self._open(self._prepare())
        epoch, batches = self._restore()
        # An epoch may have ended early, so the true step need not lead there. It is put back.
        steps_in_epoch = batches // trainer.args.gradient_accumulation_steps
        trainer.state.global_step = epoch * self._steps_per_epoch + steps_in_epoch
        if batches:
            self._stand_ins.put(*internals.batch_skipper(trainer), lambda loader, *_: loader)
        self._called.add("start")

    def _prepare(self) -> Any:
        """The restore needs the optimizer, which Trainer may make later. Returns the loader."""
        trainer, loader = self._trainer, self._loader
        if prepare := getattr(trainer, PREPARE, None):
            prepared = _, loader = prepare(self._max_steps, loader, self._checkpoint)
            self._stand_ins.put(trainer, PREPARE, lambda *_, **__: prepared)
        if trainer.optimizer is None or trainer.lr_scheduler is None:
            raise unknown_version("transformers", "this Trainer's loop makes its optimizer late")
        return loader

    def _restore(self) -> tuple[int, int]:
        """The first epoch, and its batches that are done."""
        trainer, args, checkpoint = self._trainer, self._trainer.args, self._checkpoint
        if checkpoint:
            self._source.starts_from = f"Trainer's checkpoint {checkpoint}"
        self._ckpt.restore(skip=self._given.skip)
        self._source.script.before_start_hooks()
        state = self._source.state
        forget_unfinished_step([state["model"], state["optim"], trainer.accelerator.scaler])
        self._step = self._reported = trainer.state.global_step
        if not self._ckpt.resumed:
            if self._gone:
                raise NotFoundError(
                    f"{self._gone} is no folder, and the run in {self._name} has no snapshot to "
                    "resume from. Check resume_from_checkpoint, or leave it out"
                )
            if checkpoint:
                self._own.load_optimizer(checkpoint)
            epoch, steps = divmod(self._step, self._steps_per_epoch)
            batches = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
            self._progress.epoch = epoch
            if batches:
                self._position.continue_at(epoch, batches)
            return epoch, batches

        saved = None if self._source.is_from_origin else self._progress.saved_argument
        self._argument.check(saved, "resume_from_checkpoint", f"step {self._step} of {self._name}")
        self._random = random_state.state()
        if self._given.state:
            self._restored = RestoredWeights(self._given.state, self._given.skip, self._step)
        self._check_best()
        if checkpoint and saved is None:
            self._warn(f"step {self._step} of {self._name} is resumed, and not {checkpoint}")
        if self._has_finished():
            self._warn(
                f"the run in {self._name} finished at step {self._step}, so nothing is trained. To "
                "start over, pass fresh=True or another location"
            )
            self._is_finished = True
            return self._epochs, 0
        return self._place()

    def _open(self, loader: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        self._position = Position(loader)
        shape = {
            "batches in an epoch": self._position.length,
            "batch size": args.train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "number of ranks": args.world_size,
        }
        self._progress = Progress(trainer, shape, self._argument)
        state = state_of(trainer, self._position, self._progress, self._given.state)
        self._source = _TrainerSource(state, self._given.origin)
        self._source.tokenizer = trainer.processing_class
        periods = {"steps": int(trainer.state.save_steps), "epoch": self._steps_per_epoch}
        schedule = {} if "every" in self._options else {"keep": None}
        if (args.save_total_limit or 0) > 0:
            schedule["keep"] = args.save_total_limit
        every = self._options.get("every", periods.get(args.save_strategy.value) or _NEVER)
        self._every_steps, _ = arguments.every(every)
        options: dict[str, Any] = schedule | self._options | {"every": every}
        location = self._given.location
        self._ckpt = trainer.checkpointer = Checkpointer(location, self._source, **options)
        self._stack.callback(self._use_up_fresh)
        self._stack.enter_context(self._ckpt)
        # The program may change its directory before the best model is loaded.
        self._path = arguments.canonical(arguments.location(location))
        self._name = self._path.decode(errors="replace")
        handler = trainer.callback_handler
        add_figures(handler, self._ckpt, self._stand_ins)
        if self._given.state:
            # A callback may update an EMA just before the optimizer's step, or after a skipped one.
            self._stand_ins.before(handler, "on_pre_optimizer_step", self._ckpt.fence)

    def _use_up_fresh(self) -> None:
        """Or train() after a Ctrl-C would count from step 0, on weights that are trained."""
        if self._ckpt.stats()["committed"]:
            self._options["fresh"] = False

    def _place(self) -> tuple[int, int]:
        progress, position = self._progress, self._position
        if self._trainer.args.ignore_data_skip:
            position.end_pass()
            progress.epoch = self._step // self._steps_per_epoch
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

    def _has_finished(self) -> bool:
        progress, args = self._progress, self._trainer.args
        # With larger batches the epochs have fewer steps, which an unfinished run may have passed.
        steps_count = args.max_steps > 0 or args.ignore_data_skip or progress.epoch >= self._epochs
        steps_count |= progress.shape == progress.saved_shape
        return (steps_count and self._step >= self._max_steps) or self._has_stopped_early()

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

    def _require(self, *hooks: str) -> None:
        for hook in hooks:
            if hook not in self._called:
                raise bypassed(hook)

    def _check_start(self) -> None:
        self._require("loop", "see_loader", "start")
        require("transformers", self._trainer, COUNTERS)
        self._trainer.state.global_step = self._step

    def _begin(self) -> None:
        restored, self._restored = self._restored, None
        if restored:
            restored.check()
        self._progress.begin(has_finished=self._is_finished)
        self._source.script.after_start_hooks()
        self._source.script.before_start_hooks()
        if self._ckpt.resumed:
            self._stand_ins.put(self._trainer.args, "eval_on_start", False)
            random_state.set_state(self._random)

    # ---- Training ----

    def _begin_epoch(self) -> None:
        if self._ckpt.resumed and self._position.is_pending:
            # This epoch's on_epoch_begin had had its effect before the snapshot.
            self._source.script.undo_hooks()
            random_state.set_state(self._random)
        self._mark = self._position.mark()

    def train_on_batch(self, *arguments: Any, **named: Any) -> Any:
        return self._progress.with_earlier_loss(self._own.train_on_batch(*arguments, **named))

    def get_eval_loader(self, *arguments: Any, **named: Any) -> Any:
        """Persistent workers must be followed before they start."""
        loader = self._own.get_eval_loader(*arguments, **named)
        resting_workers(loader)
        return loader

    def load_random_state(self, checkpoint: str | None) -> None:
        if self._checkpoint and not self._ckpt.resumed:
            self._own.load_random_state(checkpoint)

    def _check_step(self) -> None:
        if self._position.is_pending:
            raise unknown_version("transformers", "this Trainer's loop reads another loader")
        if self._step != self._trainer.state.global_step:
            raise bypassed("end_step")

    def save_checkpoint(self, *_: Any, **__: Any) -> None:
        state = self._trainer.state
        by_steps = self._trainer.args.save_strategy == "steps" and state.save_steps > 0
        replaced = "every" in self._options and by_steps
        self._asked |= not (replaced and state.global_step % state.save_steps == 0)

    def end_step(
        self,
        tr_loss: Any,
        grad_norm: Any,
        model: Any,
        trial: Any,
        epoch: int,
        *more: Any,
        **named: Any,
    ) -> None:
        """Trainer calls it after each step, and once more after each epoch."""
        trainer, position, state = self._trainer, self._position, self._trainer.state
        if epoch != self._progress.epoch:
            raise unknown_version("transformers", "this Trainer's loop is in another epoch")
        self._progress.see_loss(tr_loss)
        beaten = (None, state.best_metric, math.inf, -math.inf)
        self._own.end_step(tr_loss, grad_norm, model, trial, epoch, *more, **named)
        if trainer.args.save_strategy == "best" and state.best_metric not in beaten:
            state.best_global_step = state.global_step  # The earlier versions leave it unset.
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
        is_last = stops or self._progress.epoch >= self._epochs
        if not (is_last or trainer.accelerator.sync_gradients):
            self._put_off_snapshot()
            return
        with self._source.as_at_last_step() if stops and self._is_noted else nullcontext():
            self._snapshot(is_last)
        if trainer.args.gradient_accumulation_steps > 1:
            self._note()

    def _put_off_snapshot(self) -> None:
        """The epoch has ended between two batches of a step, whose gradients no snapshot holds."""
        if self._trainer.state.best_global_step == self._step != self._progress.best:
            # Its weights would be gone by then. The next step soon takes its place as the newest.
            self._snapshot(is_last=False)
            self._asked = self._progress.best == self._step
            if self._asked:
                self._warn(
                    f"step {self._step} is saved as the best while gradients add up, and a run "
                    "that resumes from it will lack them. Make each epoch a whole number of steps"
                )

    def _note(self) -> None:
        """A stop in mid-epoch is followed by hooks and batches that a run which goes on lacks."""
        self._source.note_step(self._step, {"model": self._trainer.model})

    @property
    def _is_noted(self) -> bool:
        return self._source.last_step.step == self._step

    def _snapshot(self, is_last: bool) -> None:
        trainer, step = self._trainer, self._step
        if trainer.is_deepspeed_enabled:
            # The batches of an unfinished step are taken again. Accelerate sets this for each.
            trainer.model_wrapped.set_gradient_accumulation_boundary(True)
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

    def log(self, logs: dict[str, Any], *others: Any, **named: Any) -> None:
        if "train_runtime" in logs and "start" in self._called and self._progress.earlier_seconds:
            cover_whole_run(logs, self._progress.earlier_seconds)
        self._own.log(logs, *others, **named)

    def _finish(self) -> None:
        if self._step != self._trainer.state.global_step:
            raise bypassed("end_step")
        self._ckpt.close()
        if self._trainer.args.load_best_model_at_end and self._progress.best is not None:
            self._load_best(self._progress.best)

    def _load_best(self, step: int) -> None:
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
