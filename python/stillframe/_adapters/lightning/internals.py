"""Reaches the private parts of Lightning, and refuses a version that lacks one."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from stillframe._binding.errors import UsageError

_NEEDED = (
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector.restore_optimizers_and_schedulers",
    "_checkpoint_connector.restore_training_state",
    "_checkpoint_connector.resume_start",
    "_signal_connector._original_handlers",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._load_combined_loader_states",
    "fit_loop._should_reload_train_dl",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.is_resuming",
    "fit_loop.on_advance_end",
    "fit_loop.on_iteration_done",
    "fit_loop.on_run_start",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.reset",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._module_mode.restore",
    "fit_loop.epoch_loop.val_loop._results.reset",
    "fit_loop.epoch_loop.val_loop._should_reload_val_dl",
    "fit_loop.epoch_loop.val_loop.setup_data",
)
_ABSENT = object()


def require(owner: Any, *paths: str) -> None:
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            raise UsageError(
                f"this version of Lightning has no {type(owner).__name__}.{path}, which stillframe "
                "needs to resume exactly. Upgrade stillframe, or install Lightning 2.6"
            ) from None


def check_version(trainer: Any) -> None:
    require(trainer, *_NEEDED)


def is_a(value: Any, *names: str) -> bool:
    """By name, since `lightning` and `pytorch_lightning` each have their own classes."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


class Patches:
    """Changes to single objects, undone when the block ends."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        require(owner, name)
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the method as its first argument."""
        self.set(owner, name, partial(wrapper, getattr(owner, name, None)))

    def undo(self) -> None:
        while self._replaced:
            owner, name, value = self._replaced.pop()
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *details: object) -> None:
        self.undo()
