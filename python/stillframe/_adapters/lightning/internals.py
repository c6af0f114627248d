"""The private parts of Lightning that the adapter uses, and the check that they are there."""

import importlib
from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from typing import Any

from stillframe._binding.errors import UsageError

# The paths from the Trainer that check_version() requires. Internals adds its own.
_NEEDED = [
    "fit_loop.epoch_progress.current.processed",
    "fit_loop._restarting",
    "fit_loop.on_advance_end",
    "fit_loop.on_advance_start",
    "fit_loop.on_run_start",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.reset",
    "fit_loop.epoch_loop.val_loop.setup_data",
]
LOAD_LOADER_STATES = "_load_combined_loader_states"  # a method of the fit loop
_ABSENT = object()


def _part(path: str, *members: str, is_late: bool = False) -> Any:
    """A property for the Trainer's attribute at `path`. One that `is_late` comes with the fit."""
    _NEEDED.extend([] if is_late else [f"{path}.{member}" for member in members] or [path])
    owner, _, name = f"trainer.{path}".rpartition(".")
    return property(
        attrgetter(f"trainer.{path}"),
        lambda self, value: setattr(attrgetter(owner)(self), name, value),
    )


class Internals:
    connector = _part("_checkpoint_connector", "dump_checkpoint", "resume_start")
    loaded_checkpoint = _part("_checkpoint_connector._loaded_checkpoint")
    signal_handlers = _part("_signal_connector._original_handlers")
    loader = _part("fit_loop._combined_loader")
    iterator = _part("fit_loop._combined_loader._iterator", is_late=True)
    cycled = _part("fit_loop._combined_loader._iterator._consumed", is_late=True)
    fetcher = _part("fit_loop._data_fetcher")
    reload_epoch = _part("fit_loop._last_train_dl_reload_epoch")
    should_reload = _part("fit_loop._should_reload_train_dl")
    has_read_all_batches = _part("fit_loop.epoch_loop._num_ready_batches_reached")
    logged_step = _part("fit_loop.epoch_loop._batches_that_stepped")
    is_time_to_log = _part("_logger_connector.should_update_logs")
    should_accumulate = _part("fit_loop.epoch_loop._should_accumulate")
    results = _part("fit_loop.epoch_loop._results", "update_metrics")
    val_loader = _part("fit_loop.epoch_loop.val_loop._combined_loader")
    val_module_mode = _part("fit_loop.epoch_loop.val_loop._module_mode", "restore")
    val_results = _part("fit_loop.epoch_loop.val_loop._results", "reset")
    val_should_reload = _part("fit_loop.epoch_loop.val_loop._should_reload_val_dl")

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def check_loader(self) -> None:
        require(self.loader, "_iterator", "reset")

    def end_restart(self) -> None:
        """As the loops do after an iteration. Lightning 2.4 has one flag for it, and no method."""
        fit = self.trainer.fit_loop
        for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):
                loop.on_iteration_done()


def require(owner: Any, *paths: str) -> None:
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            raise UsageError(
                f"this version of Lightning has no {type(owner).__name__}.{path}, which stillframe "
                "needs to resume exactly. Upgrade stillframe, or install Lightning 2.4 to 2.6"
            ) from None


def check_version(trainer: Any) -> None:
    require(trainer, *_NEEDED, f"fit_loop.{LOAD_LOADER_STATES}")
    connector = trainer._checkpoint_connector
    require(connector, "restore_optimizers_and_schedulers", "restore_training_state")


def is_tuning(trainer: Any) -> bool:
    """Tuner calls fit() only for a search, which must find at each start what it found before."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def first_weights(trainer: Any) -> list[tuple[Any, Any]]:
    """ModelPruning goes back to copies that it does not save. Each comes with the live weight."""
    pairs = []
    for callback in (each for each in trainer.callbacks if is_a(each, "ModelPruning")):
        for layer in (vars(callback).get("_original_layers") or {}).values():
            for number, name in layer["names"]:
                module, _ = callback._parameters_to_prune[number]
                live = getattr(module, f"{name}_orig", getattr(module, name))
                pairs.append((getattr(layer["data"], name), live))
    return pairs


def claim_paths(package: str, claim: Callable[[Any, Any, bool], str | None]) -> None:
    """Lightning turns "last" and "best" into files before it calls any hook, unless claimed."""
    connectors = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")
    require(connectors, "_CheckpointConnector._parse_ckpt_path")
    parse = connectors._CheckpointConnector._parse_ckpt_path

    @wraps(parse)
    def parse_ckpt_path(self: Any, state_fn: Any, ckpt_path: Any, **facts: bool) -> Any:
        claimed = claim(self.trainer, ckpt_path, facts["model_provided"])
        return claimed or parse(self, state_fn, ckpt_path, **facts)

    connectors._CheckpointConnector._parse_ckpt_path = parse_ckpt_path


def is_a(value: Any, *names: str) -> bool:
    """By name, since `lightning` and `pytorch_lightning` each have their own classes."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_lightnings(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith(("lightning.", "pytorch_lightning."))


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
