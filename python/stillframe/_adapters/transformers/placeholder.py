"""A checkpoint with nothing in it, which sends Trainer down its own path for resuming.

Only there does Trainer begin in a later epoch, or in the middle of one. It works both out from the
step in its state, so the adapter puts the right step there once it has restored a snapshot.
"""

import os
import tempfile
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState


class Placeholder(tempfile.TemporaryDirectory[str]):
    def __init__(self, trainer: Any) -> None:
        super().__init__(prefix="stillframe-")
        self._trainer, args = trainer, trainer.args
        # Trainer warns if any of these differs from its arguments.
        periods = {name: getattr(args, name) for name in ("logging_steps", "save_steps")}
        periods |= {"eval_steps": args.eval_steps} if args.eval_steps is not None else {}
        state = TrainerState(epoch=0, train_batch_size=args.train_batch_size, **periods)
        state.save_to_json(os.path.join(self.name, TRAINER_STATE_NAME))

    def withdraw(self) -> None:
        """Once Trainer has read it. That leaves the state of a Trainer which was given none."""
        self.cleanup()  # A job that is killed would leave it behind.
        trainer = self._trainer
        parts = [*trainer.callback_handler.callbacks, trainer.control]
        new = TrainerState(stateful_callbacks=[p for p in parts if isinstance(p, ExportableState)])
        trainer.state.stateful_callbacks = new.stateful_callbacks
