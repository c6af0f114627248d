"""Snapshots and automatic resume for Hugging Face's Trainer. See docs/guides/transformers.md."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from stillframe._adapters.accelerate.internals import check_setup
from stillframe._adapters.resume_argument import ResumeArgument
from stillframe._adapters.transformers.internals import check_hooks
from stillframe._adapters.transformers.run import Attachment, Run
from stillframe._adapters.transformers.state import check_others
from stillframe._binding import arguments
from stillframe._binding.errors import UsageError, warn
from stillframe._core.checkpointer import check_options
from stillframe._core.origin import ORIGIN_OPTIONS, origin_of_adapter

__all__ = ["attach"]

# TrainingArguments that cannot work, with the cause and the remedy.
_REFUSED = {
    "auto_find_batch_size": "a restarted job may find another size, which moves the data "
    "position. Set per_device_train_batch_size",
    "enable_jit_checkpoint": "stillframe saves on SIGTERM itself. Leave it out",
    "save_only_model": "a run cannot resume from the model alone. Leave it out, and use "
    "`stillframe export --key model` for the weights",
}


def attach(
    trainer: Trainer,
    location: arguments.Location,
    *,
    state: Mapping[str, Any] | None = None,
    start_from: arguments.Location | None = None,
    start_step: int | None = None,
    start_tag: str | None = None,
    skip: Iterable[str] = (),
    **options: Any,
) -> None:
    """Has trainer.train() resume from `location`, and snapshot there in place of checkpoints.

    `state` names anything to store beside the Trainer's own, such as an EMA. `options` are those
    of stillframe.Checkpointer. `every` and `keep` default to what the TrainingArguments say.
    With `start_from`, a new run is a branch of the run there.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(
            f"the trainer is a {type(trainer).__name__}, not a transformers.Trainer. The order is "
            "attach(trainer, location)"
        )
    arguments.location(location)
    check_options("attach", options, ORIGIN_OPTIONS)
    skipped = arguments.paths("skip", skip)
    origin = origin_of_adapter(start_from, start_step, start_tag, skipped)
    given = Attachment(location, {} if state is None else state, options, origin, skipped)
    check_others(given.state)
    check_hooks(trainer)
    _check_arguments(trainer)
    own_train = getattr(trainer.train, "__stillframe_own__", trainer.train)

    def train(
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        *arguments: Any,
        **named: Any,
    ) -> Any:
        if trial is not None:
            raise UsageError(
                "the trials of a hyperparameter search would resume from each other. Search with "
                "a Trainer that is not attached, and attach the final run"
            )
        is_named = resume_from_checkpoint not in (None, True, "")
        if resume_from_checkpoint is True:
            folder = trainer.args.output_dir or ""
            resume_from_checkpoint = get_last_checkpoint(folder) if os.path.isdir(folder) else None
        if origin and resume_from_checkpoint:
            raise UsageError(
                "start_from and resume_from_checkpoint each name a start. Leave one of them out"
            )
        argument, gone = ResumeArgument(resume_from_checkpoint, is_named), None
        # Once the run has snapshots, the folder that it began from may be deleted.
        if resume_from_checkpoint and not os.path.isdir(resume_from_checkpoint):
            gone, resume_from_checkpoint = resume_from_checkpoint, None
        with ExitStack() as stack:
            Run(trainer, given, stack, gone, argument)
            if arguments:
                return own_train(resume_from_checkpoint, trial, *arguments, **named)
            return own_train(resume_from_checkpoint=resume_from_checkpoint, **named)

    vars(train)["__stillframe_own__"] = own_train
    vars(trainer)["train"] = train


def _check_arguments(trainer: Trainer) -> None:
    args = trainer.args
    check_setup(trainer.accelerator)
    for name, reason in _REFUSED.items():
        if getattr(args, name, False):
            raise UsageError(f"{name} cannot be used with stillframe: {reason}")
    optimizer = getattr(args.optim, "value", args.optim)
    if "layerwise" in optimizer or "lomo" in optimizer:
        raise UsageError(
            f"optim={optimizer!r} cannot be used with stillframe: it steps during the backward "
            "pass, and has no state that can be read. Use one that steps afterwards"
        )
    if args.push_to_hub and args.hub_strategy != "end":
        warn(
            "there are no checkpoint folders to push to the Hub while training, so only "
            'save_model() and push_to_hub() push. Set hub_strategy="end"'
        )
