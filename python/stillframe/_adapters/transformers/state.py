"""The entries of a snapshot under Trainer: its own, and those that attach() was given."""

from collections.abc import Iterable, Mapping
from typing import Any

from stillframe._adapters.accelerate.internals import inner_optimizer
from stillframe._binding.errors import UsageError
from stillframe._core import random_state
from stillframe._core.last_step import LastStep
from stillframe._core.outlines import Outlines
from stillframe._core.preflight import check_state

_OWN_NAMES = ("model", "optim", "sched", "scaler", "data", "trainer")


def state_of(trainer: Any, position: Any, progress: Any, others: Mapping[str, Any]) -> Any:
    """After the Accelerator has prepared the model and the optimizer."""
    check_others(others)
    state = {
        "model": trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model,
        "optim": inner_optimizer(trainer.optimizer),
        "sched": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        "data": position,
        "trainer": progress,
    }
    return {name: part for name, part in state.items() if part is not None} | dict(others)


def check_others(others: Any) -> None:
    if not isinstance(others, Mapping):
        check_state(others)
    for name in _OWN_NAMES:
        if name in others:
            raise UsageError(
                f"state[{name!r}] has the name of a part of the Trainer, which is stored anyway. "
                f"Leave it out, or give it a name other than {', '.join(_OWN_NAMES)}"
            )


class RestoredWeights:
    """Watches those in `others`, which a hook that runs at every start may set up anew."""

    def __init__(self, others: Mapping[str, Any], skip: Iterable[str], step: int) -> None:
        skipped = {path.partition("/")[0] for path in skip}
        self._entries = {name: part for name, part in others.items() if name not in skipped}
        self._noted = LastStep(Outlines())
        self._noted.note(step, self._entries, {}, random_state.capture())

    def check(self) -> None:
        if name := self._noted.what_has_moved(self._entries, {}):
            raise UsageError(
                f"on_train_begin has changed state[{name!r}], which was just restored from step "
                f"{self._noted.step}, so the run would go on without it. Set it up before "
                "train(), or only if state.global_step is 0"
            )
