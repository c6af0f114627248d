"""A snapshot that is Lightning's own checkpoint, with the model and optimizers read in place."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _arguments, _frameworks, _native
from ._capture import encode_extra
from ._checkpointer import Checkpointer
from ._encode import Encoder
from ._errors import MismatchError, UsageError, warn
from ._lightning_internals import Patches, is_a
from ._reader import Reading
from ._regrouping import fit_to_rank
from ._restore import Restore
from ._torch_modules import module_state

OURS = "stillframe"  # the key, beside Lightning's own, for what it leaves out
_IDLE_HOOKS = ("Callback.on_save_checkpoint", "CheckpointHooks.on_save_checkpoint")


class LightningCheckpointer(Checkpointer):
    _stores_last_step = False

    def __init__(self, location: _arguments.Location, trainer: Any, **options: Any) -> None:
        module = trainer.lightning_module
        options.setdefault("meta", dict(module.hparams) or None)
        super().__init__(location, {"state_dict": module}, **options)
        self._has_optimizer = True  # they are made later
        self._trainer = trainer
        self._hyperparameters: dict[tuple[str, Any], tuple[Any, Any]] = {}
        self._loaded: Callable[[], dict[str, Any] | None] = lambda: None
        self._may_go_on = False
        self.additions: Callable[[], Any] = dict

    # ---- Saving ----

    def _describe(self, encoder: Encoder) -> _native.State:
        with Patches() as patches:
            patches.set(self, "_state", self._checkpoint())
            return super()._describe(encoder)

    def _checkpoint(self) -> dict[str, Any]:
        """The objects stand in for their state_dict(), which lets their copy overlap training."""
        trainer = self._trainer
        module, optimizers = trainer.lightning_module, trainer.optimizers
        hooked = any(
            getattr(owner.on_save_checkpoint, "__qualname__", "") not in _IDLE_HOOKS
            for owner in (module, trainer.precision_plugin, *trainer.callbacks)
        )
        weights = module_state(module) if hooked else module
        before = weights.copy() if hooked else None
        with Patches() as patches, torch.no_grad():
            patches.set(trainer.strategy, "lightning_module_state_dict", lambda: weights)
            patches.set(
                trainer.strategy,
                "optimizer_state",
                lambda optimizer: optimizer.state_dict() if hooked else optimizer,
            )
            checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
        if hooked and _same(checkpoint.get("state_dict"), before):
            checkpoint["state_dict"] = module
        if hooked and _same(
            checkpoint.get("optimizer_states"), [o.state_dict() for o in optimizers]
        ):
            checkpoint["optimizer_states"] = optimizers
        for owner in filter(None, (module, trainer.datamodule)):
            key = owner.CHECKPOINT_HYPER_PARAMS_KEY
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
            if isinstance(given := checkpoint.get(key), Mapping):
                checkpoint[key] = {name: self._storable(key, name, given[name]) for name in given}
        checkpoint[OURS] = self.additions()
        return checkpoint

    def _storable(self, key: str, name: Any, value: Any) -> Any:
        """Lightning never restores a hyperparameter, so an object among them need not stop it."""
        known = self._hyperparameters.get((key, name))
        if known and known[0] is value:
            return known[1]
        stored = value
        try:
            if not _frameworks.of_array(value):
                encode_extra(value)
        except UsageError:
            stored = _arguments.readable(value)
            if not known and self._trainer.is_global_zero:
                warn(
                    f"{key}[{name!r}] is a {type(value).__name__}, and stillframe stores no code, "
                    "so it is recorded as plain values or text. Pass it to load_from_checkpoint()"
                )
        self._hyperparameters[key, name] = value, stored
        return stored

    # ---- Loading ----

    def load(self, step: int | None, tag: str | None, *, may_go_on: bool) -> dict[str, Any] | None:
        """The checkpoint for Lightning to restore. None if the run is empty.

        Or with `may_go_on`, if the trainer has already come as far.
        """
        self._may_go_on = may_go_on
        self.restore(step, tag=tag)
        loaded, self._loaded = self._loaded, lambda: None
        return loaded()

    def _plan(self, reading: Reading, skipped: list[str]) -> Restore:
        trainer, saved = self._trainer, reading.state
        if not isinstance(saved, dict) or "pytorch-lightning_version" not in saved:
            raise MismatchError(f"{reading.name} was not saved by Lightning. Use a new location")
        self._loaded = lambda: None
        if self._may_go_on and trainer.global_step >= max(reading.step, 1):
            reading.state = reading.random = None
            return Restore(reading, {}, skipped)
        held = {"state_dict": trainer.lightning_module}
        if trainer.state.fn == "fit":
            held["optimizer_states"] = trainer.optimizers
        fit_to_rank(reading, held, positions=False)
        saved = reading.state
        if trainer.state.fn != "fit":
            saved = {key: saved[key] for key in saved if key not in ("optimizer_states", OURS)}
            reading.random = None
        # Shards are read in place. For the rest, hooks may yet change the model or the checkpoint.
        live = {}
        if is_a(trainer.strategy, "ModelParallelStrategy"):
            live = {"state_dict": trainer.lightning_module, "optimizer_states": trainer.optimizers}
        reading.state = {key: saved[key] for key in live if key in saved}
        rest = reading.new({key: saved[key] for key in saved if key not in live}, "cpu")
        self._loaded = lambda: (
            reading.finished(rest)
            | ({"state_dict": trainer.lightning_module.state_dict()} if live else {})
        )
        return Restore(reading, {key: live[key] for key in reading.state}, skipped)


def _same(found: Any, expected: Any) -> bool:
    """Whether the hooks have left a state_dict() as it was."""
    if found is expected:
        return True
    if type(found) is not type(expected):
        return False
    if isinstance(expected, dict):
        return list(found) == list(expected) and all(map(_same, found.values(), expected.values()))
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(_same, found, expected))
    return isinstance(expected, int) and bool(found == expected)
