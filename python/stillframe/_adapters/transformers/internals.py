"""The private parts of Trainer that the adapter uses, and the check that this version has them."""

import inspect
from typing import Any

from transformers import Trainer

from stillframe._adapters.accelerate.internals import require, unknown_version

# Each key is a method in run.py, with the one of Trainer that it replaces and its parameters.
HOOKS = {
    "see_loader": ("set_initial_training_values", "args dataloader"),
    "start": (
        "_init_training_state",
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    ),
    "prepare": ("_prepare_for_training", "max_steps train_dataloader resume_from_checkpoint"),
    "load_optimizer": ("_load_optimizer_and_scheduler", "checkpoint"),
    "run_epoch": ("_run_epoch", "epoch resume_from_checkpoint"),
    "skip_batches": ("get_resumed_dataloader", "dataloader num_batches"),
    "get_eval_loader": ("get_eval_dataloader", ""),
    "load_random_state": ("_load_rng_state", "checkpoint"),
    "end_step": ("_maybe_log_save_evaluate", ""),
    "save_checkpoint": ("_save_checkpoint", ""),
    "finish": ("_finalize_training", "trial num_train_samples start_time"),
}

# Trainer sets these just before on_train_begin, and they are not in its own checkpoints.
COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")
LOSS = "_tr_loss"


def check_hooks(trainer: Trainer) -> None:
    for name, needed in HOOKS.values():
        require("transformers", trainer, [name])
        # A subclass may pass them on as *args.
        found = inspect.signature(getattr(Trainer, name, getattr(trainer, name))).parameters
        if [word for word in found if word in needed.split()] != needed.split():
            raise unknown_version("transformers", f"Trainer.{name}() has other parameters")


def bypassed(hook: str) -> Exception:
    return unknown_version("transformers", f"this Trainer's loop does not call {HOOKS[hook][0]}()")


def kept_eval_loaders(trainer: Trainer) -> dict[str, Any]:
    """Those with persistent workers, by the name of their dataset."""
    return getattr(trainer, "_eval_dataloaders", {})
