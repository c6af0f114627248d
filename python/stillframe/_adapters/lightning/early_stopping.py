"""What EarlyStopping's own state gets wrong on a resume: its patience, and that it has stopped."""

from collections.abc import Callable
from typing import Any

from stillframe._adapters.lightning.internals import Patches
from stillframe._binding.errors import warn


class EarlyStops:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._callbacks = trainer, trainer.early_stopping_callbacks
        self._patience = [callback.patience for callback in self._callbacks]
        self._has_stopped = False
        for callback in self._callbacks:
            for hook in ("on_train_epoch_end", "on_validation_end"):
                patches.wrap(callback, hook, self._watch)

    def _watch(self, hook: Callable[..., None], *arguments: Any) -> None:
        """Before Lightning 2.6, a stop in the first epoch leaves no trace in the callback."""
        was_stopping = self._trainer.should_stop
        hook(*arguments)
        self._has_stopped |= self._trainer.should_stop and not was_stopping

    def get(self) -> dict[str, Any]:
        return {"patience": self._patience, "stopped_early": self._has_stopped}

    def resume(self, saved: dict[str, Any]) -> None:
        """Once the callbacks have loaded their states, each with its old patience."""
        trainer = self._trainer
        patiences = zip(self._callbacks, saved.get("patience", ()), self._patience, strict=False)
        for callback, before, now in patiences:
            if before != now:
                callback.patience = now
                if trainer.is_global_zero:
                    warn(f"the script has changed patience from {before} to {now}, and that holds")
        if any(saved.get("stopped_early") or _says_stopped(each) for each in self._callbacks):
            trainer.should_stop = self._has_stopped = True
            if trainer.is_global_zero:
                warn("this run has stopped early. To train on, leave EarlyStopping out")


def _says_stopped(callback: Any) -> bool:
    reason = getattr(callback, "stopping_reason", None)
    return bool(callback.stopped_epoch or (reason and reason.value))
