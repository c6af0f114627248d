"""The private parts of Trainer that the adapter uses, and the check that this version has them."""

import inspect
from typing import Any

import transformers.trainer
from transformers import Trainer

from stillframe._adapters.accelerate.internals import require, unknown_version

# Each key is a method in run.py, with the one of Trainer that it replaces and its parameters.
# Every supported version has them all. The events of the callbacks do the rest.
HOOKS = {
    "loop": ("_inner_training_loop", "resume_from_checkpoint"),
    "see_loader": ("set_initial_training_values", "args dataloader"),
    "start": ("_load_callback_state", ""),
    "load_model": ("_load_from_checkpoint", "resume_from_checkpoint"),
    "load_optimizer": ("_load_optimizer_and_scheduler", "checkpoint"),
    "load_random_state": ("_load_rng_state", "checkpoint"),
    "get_eval_loader": ("get_eval_dataloader", ""),
    "train_on_batch": ("training_step", ""),
    "end_step": ("_maybe_log_save_evaluate", "tr_loss grad_norm model trial epoch"),
    "save_checkpoint": ("_save_checkpoint", ""),
    "log": ("log", "logs"),
}

# Since 5.3, Trainer makes the optimizer in this method, after it has read where to begin.
PREPARE = "_prepare_for_training"
_PREPARE_PARAMETERS = "max_steps train_dataloader resume_from_checkpoint"

# Trainer sets these just before on_train_begin, and they are not in its own checkpoints.
LAST_LOGGED, LOGGED_LOSS = "_globalstep_last_logged", "_total_loss_scalar"
COUNTERS = (LOGGED_LOSS, LAST_LOGGED, "current_flos")
FIRST_STEP = "_initial_global_step"  # only the later versions have it
LOSS = "_tr_loss"  # its name in a snapshot


def check_hooks(trainer: Trainer) -> None:
    late = [(PREPARE, _PREPARE_PARAMETERS)] if hasattr(trainer, PREPARE) else []
    for name, needed in (*HOOKS.values(), *late):
        require("transformers", trainer, [name])
        # A subclass may pass them on as *args.
        found = inspect.signature(getattr(Trainer, name, getattr(trainer, name))).parameters
        if [word for word in found if word in needed.split()] != needed.split():
            raise unknown_version("transformers", f"Trainer.{name}() has other parameters")


def bypassed(hook: str) -> Exception:
    return unknown_version("transformers", f"this Trainer's loop does not call {HOOKS[hook][0]}()")


def batch_skipper(trainer: Trainer) -> tuple[Any, str]:
    """The owner and the name of the function that has a loader pass over its first batches."""
    if hasattr(trainer, "get_resumed_dataloader"):
        return trainer, "get_resumed_dataloader"
    return transformers.trainer, "skip_first_batches"


def engine_loader() -> tuple[Any, str]:
    """The same for the function that loads a checkpoint into a DeepSpeed engine."""
    return transformers.trainer, "deepspeed_load_checkpoint"


def kept_eval_loaders(trainer: Trainer) -> dict[str, Any]:
    """Those with persistent workers, by the name of their dataset."""
    return getattr(trainer, "_eval_dataloaders", {})
