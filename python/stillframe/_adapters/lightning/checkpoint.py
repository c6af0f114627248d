"""A snapshot that is Lightning's own checkpoint, with the model and optimizers read in place."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from stillframe._adapters.lightning.internals import Internals, Patches, is_a, is_lightnings
from stillframe._adapters.lightning.optimizers import complete_partitions, own_state
from stillframe._adapters.lightning.shards import Layouts, placed_like
from stillframe._arrays import backends
from stillframe._arrays.torch.modules import module_state
from stillframe._arrays.torch.scaler import scaler_state
from stillframe._arrays.torch.script.layers import under_live_names
from stillframe._arrays.torch.script.record import is_part
from stillframe._binding import arguments
from stillframe._binding.errors import MismatchError, UsageError, warn
from stillframe._core.capture import Capture
from stillframe._core.extra import check_plain
from stillframe._core.reader import Reading
from stillframe._core.resharding import fit_to_rank
from stillframe._core.restore import Restore
from stillframe._core.source import StateSource
from stillframe._tree.config_changes import merged_value
from stillframe._tree.encode import Encoder
from stillframe._tree.three_way import same

OURS = "stillframe"  # the key, beside Lightning's own, for what it leaves out
_HPARAMS = "hyper_parameters"
_SCALARS = (bool, int, float, str)
_IDLE_HOOKS = ("Callback.on_save_checkpoint", "CheckpointHooks.on_save_checkpoint")


class LightningSource(StateSource):
    stores_last_step = False

    def __init__(self, trainer: Any, skip: list[str], *, may_go_on: bool = False) -> None:
        """With `may_go_on`, nothing is loaded if the trainer has already come as far."""
        super().__init__({"state_dict": trainer.lightning_module})
        self.tokenizer = getattr(trainer.datamodule, "tokenizer", None)
        self.trainer, self._skip, self._may_go_on = trainer, skip, may_go_on
        # Shards are read in place. For the rest, hooks may yet change the model or the checkpoint.
        self._reads_in_place = is_a(trainer.strategy, "ModelParallelStrategy")
        self._reading: Reading | None = None  # from the read until the optimizers exist
        self._hyperparameters: dict[tuple[str, Any], tuple[Any, Any]] = {}
        self._loaded: Callable[[], dict[str, Any] | None] = lambda: None
        self._loaded_weights: list[tuple[Any, Any]] = []  # each live one, and a copy
        self._has_read_weights = False  # in place, so that nothing is left to load
        self.is_of_later_fit: Callable[[dict[str, Any]], bool] = lambda saved: False
        self.began_with: list[Any] | None = None  # the snapshot's record of ckpt_path
        self.additions: Callable[[], Any] = dict

    def record_script(self, dry_run: Encoder | None = None) -> None:
        self.has_optimizer = True  # Lightning makes them later.
        self._record = self.script  # An evaluation needs it after closing.
        if self._reads_in_place:
            self.look()

    def look(self) -> None:
        """Once the script has built all, which takes until configure_optimizers()."""
        parts = {
            f"{key}/{number}": part
            for key, found in self._trainers_parts().items()
            for number, part in enumerate(found)
            if is_part(part)
        }
        module = self.trainer.lightning_module
        self._record.look(parts | {_HPARAMS: module.hparams}, {"state_dict": module})

    def after_setup(self) -> None:
        """on_fit_start() comes next, and may initialise weights that have just been loaded."""
        self.look()
        module = self.trainer.lightning_module
        hooks = (owner.on_fit_start for owner in (module, *self.trainer.callbacks))
        is_resuming = self._reading and self.trainer.state.fn == "fit"
        if is_resuming and not all(is_lightnings(hook) for hook in hooks):
            tensors = (value for value in module_state(module).values() if torch.is_tensor(value))
            self._loaded_weights = [(live, live.detach().to("cpu", copy=True)) for live in tensors]

    def _trainers_parts(self) -> dict[str, list[Any]]:
        trainer = self.trainer
        if trainer.state.fn != "fit":
            return {}
        return {
            "optimizer_states": list(trainer.optimizers),
            "lr_schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
        }

    # ---- Saving ----

    def describe(self, encoder: Encoder, capture: Capture) -> dict[str, Any]:
        """The objects stand in for their state_dict(), which lets their copy overlap training."""
        self._record.notice(self._trainers_parts())
        trainer = self.trainer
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
                lambda optimizer: own_state(optimizer) if hooked else optimizer,
            )
            # A hook would expect numbers in the scaler's state.
            if not hooked and (scaler := getattr(trainer.precision_plugin, "scaler", None)):
                patches.set(scaler, "state_dict", partial(dict, scaler_state(scaler)))
            checkpoint: dict[str, Any] = Internals(trainer).connector.dump_checkpoint(False)
        if hooked and _same(checkpoint.get("state_dict"), before):
            checkpoint["state_dict"] = module
        if hooked and _same(checkpoint.get("optimizer_states"), list(map(own_state, optimizers))):
            checkpoint["optimizer_states"] = optimizers
        for owner in filter(None, (module, trainer.datamodule)):
            key = owner.CHECKPOINT_HYPER_PARAMS_KEY
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
            if isinstance(given := checkpoint.get(key), Mapping):
                checkpoint[key] = {name: self._storable(key, name, given[name]) for name in given}
        are_rewritten = checkpoint.get("state_dict") is not module
        checkpoint[OURS] = self.additions() | {"weights_rewritten": are_rewritten}
        return checkpoint

    def _storable(self, key: str, name: Any, value: Any) -> Any:
        """Lightning never restores a hyperparameter, so an object among them need not stop it."""
        known = self._hyperparameters.get((key, name))
        if known and known[0] is value:
            return known[1]
        stored = value
        try:
            if not backends.of_array(value):
                check_plain(value)
        except UsageError:
            stored = arguments.readable(value)
            if not known and self.trainer.is_global_zero:
                warn(
                    f"{key}[{name!r}] is a {type(value).__name__}, and stillframe stores no code, "
                    "so it is recorded as plain values or text. Pass it to load_from_checkpoint()"
                )
        self._hyperparameters[key, name] = value, stored
        return stored

    # ---- Loading ----

    def take_loaded(self) -> dict[str, Any] | None:
        """After the restore: the checkpoint for Lightning, or None if nothing was loaded."""
        loaded, self._loaded = self._loaded, lambda: None
        return loaded()

    def plan_restore(self, reading: Reading, skip: list[str]) -> Restore:
        trainer, saved = self.trainer, reading.state
        if not isinstance(saved, dict) or "pytorch-lightning_version" not in saved:
            raise MismatchError(f"{reading.name} was not saved by Lightning. Use a new location")
        self._loaded, self._reading = lambda: None, None
        self.began_with = saved.get(OURS, {}).get("began_with")
        if self._may_go_on and trainer.global_step >= max(reading.step, 1):
            reading.state = reading.random = None
            return Restore(reading, {}, [])
        held = {"state_dict": trainer.lightning_module}
        if trainer.state.fn == "fit":
            held["optimizer_states"] = trainer.optimizers
        fit_to_rank(reading, held, self._skip, positions=False)
        if trainer.state.fn == "fit" and not self._reads_in_place:
            complete_partitions(reading)
        saved = reading.state
        are_rewritten = saved.get(OURS, {}).get("weights_rewritten")
        if trainer.state.fn != "fit":
            saved = {key: saved[key] for key in saved if key not in ("optimizer_states", OURS)}
            reading.random = None
        if self._reads_in_place:
            return self._plan_shards(reading, saved, are_rewritten)
        rest = reading.new(saved, "cpu")
        self._loaded = lambda: reading.finished(rest)
        self._reading, reading.state = reading, None
        reading.beside = reading.new(reading.beside, "cpu")
        return Restore(reading, {}, [])

    def _plan_shards(self, reading: Reading, saved: dict[str, Any], are_rewritten: bool) -> Restore:
        """Weights that hooks have rewritten, or that another fit() has saved, go through a copy."""
        module = self.trainer.lightning_module
        if self.is_of_later_fit(saved):
            saved = {key: saved[key] for key in saved if key != "optimizer_states"}
            live, reading.state, reading.random = {}, None, None
            restore = Restore(reading, {}, [])
        else:
            live = ({} if are_rewritten else {"state_dict": module}) | self._trainers_parts()
            restore = self._restore(reading, live, saved)
        rest = {key: saved[key] for key in saved if key not in live}
        rest = reading.new(Layouts(module, saved.get("state_dict")).read(restore, rest), "cpu")
        restore.refuse_if_different()
        in_place = self._has_read_weights = "state_dict" in live
        self._loaded = lambda: (
            reading.finished(rest) | ({"state_dict": module.state_dict()} if in_place else {})
        )
        return restore

    def _restore(self, reading: Reading, live: dict[str, Any], saved: dict[str, Any]) -> Restore:
        reading.state = {key: saved[key] for key in live if key in saved}
        if "lr_schedulers" in reading.state:
            # A callback that has put its own scheduler in place restores that one itself.
            reading.state["lr_schedulers"] = saved["lr_schedulers"][: len(live["lr_schedulers"])]
            reading.beside = reading.beside | {
                f"lr_schedulers/{number}": {"settings": state}
                for number, state in enumerate(saved["lr_schedulers"])
                if number >= len(live["lr_schedulers"])
            }
        resumes = self.trainer.state.fn == "fit"
        skip = [path for path in self._skip if not path.startswith(_HPARAMS)]
        restore = Restore(reading, live, skip, self._record, resumes=resumes)
        if resumes:
            self._plan_hparams(restore, reading.built.get(_HPARAMS), saved.get(_HPARAMS))
        return restore

    def _plan_hparams(self, restore: Restore, built: Any, saved: Any) -> None:
        """Those that hooks have changed. One that is an object was stored only as text."""
        hparams = self.trainer.lightning_module.hparams
        if not built or not isinstance(saved, dict):
            return
        for name, before in built["config"].items():
            values = before, hparams.get(name), saved.get(name)
            is_left = _HPARAMS in self._skip or f"{_HPARAMS}/{name}" in self._skip
            if is_left or not all(type(value) in _SCALARS for value in values):
                continue
            if not same(before, saved[name]):
                merged = merged_value(restore, _HPARAMS, name, *values)
                restore.afterwards(_HPARAMS, partial(hparams.update, {name: merged}))
        restore.refuse_if_different()

    def load_weights(self, method: Callable[..., None], checkpoint: Any, **options: Any) -> None:
        """Around the strategy's method, which under ModelParallelStrategy does nothing."""
        method(self.under_live_names(checkpoint), **options)
        if self._reads_in_place and not self._has_read_weights:
            module, weights = self.trainer.lightning_module, checkpoint["state_dict"]
            live = module_state(module)
            weights.update({key: placed_like(live.get(key), weights[key]) for key in weights})
            module.load_state_dict(weights, **options)

    def under_live_names(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Pruning reorders the parameters, so it must wait until the optimizers are made."""
        record = self._reading and self._reading.beside.get("state_dict")
        if not record:
            return checkpoint
        saved, live = checkpoint["state_dict"], module_state(self.trainer.lightning_module)
        renamed = under_live_names(OrderedDict(saved), live, record["pruned"])
        vars(renamed).update(getattr(saved, "__dict__", {}))  # the modules' versions
        return checkpoint | {"state_dict": renamed}

    def restore_the_rest(self, checkpoint: dict[str, Any]) -> None:
        """The optimizers and schedulers, and what the model's state_dict() leaves out."""
        reading, self._reading = self._reading, None
        while self._loaded_weights:
            live, loaded = self._loaded_weights.pop()
            if live.shape == loaded.shape:
                live.detach().copy_(loaded)
        if reading:
            reading.random, reading.beside = None, reading.finished(reading.beside)
            with reading.interpreting():
                restore = self._restore(reading, self._trainers_parts(), checkpoint)
            restore.apply()
            restore.log_changes()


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
