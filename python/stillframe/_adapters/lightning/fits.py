"""Takes a restarted script through the fit() calls that it had finished."""

from typing import Any

from stillframe._adapters.lightning.checkpoint import OURS
from stillframe._adapters.lightning.internals import Internals, Patches
from stillframe._arrays.torch.modules import module_state
from stillframe._binding.errors import warn
from stillframe._core import random_state
from stillframe._tree.json_text import Rendered


def _limits_of(trainer: Any) -> list[int]:
    return [trainer.max_epochs, trainer.max_steps]


def ending_of(trainer: Any) -> dict[str, Any]:
    """The script may draw numbers before its next fit(), as to split the data."""
    return {"limits": _limits_of(trainer), "random": Rendered(random_state.state())}


class EarlierFit:
    def __init__(self, trainer: Any, checkpoint: dict[str, Any], before: list[Any]) -> None:
        """`before` has the endings of the calls before this one."""
        number = len(before)
        endings = checkpoint.get(OURS, {}).get("earlier_fits", [])[number : number + 1]
        self._ending = next((e for e in endings if e["limits"] == _limits_of(trainer)), None)
        self._trainer = trainer
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
        self.has_ended = bool(self._ending) or 0 <= (trainer.max_epochs or -1) < epochs

    def pass_over(self, checkpoint: dict[str, Any], run: str, patches: Patches) -> tuple[str, Any]:
        """The model gets the newest weights, as after any run that has finished."""
        trainer, ending = self._trainer, self._ending
        for step in ("restore_training_state", "restore_callbacks"):
            patches.set(Internals(trainer).connector, step, lambda: None)
        patches.set(
            trainer.fit_loop, "run", lambda: random_state.set_state(ending and ending["random"])
        )
        if ending:  # The script may change the model before the later fit().
            weights, saved = module_state(trainer.lightning_module), checkpoint["state_dict"]
            for key in weights.keys() & saved.keys():
                if getattr(weights[key], "shape", None) == getattr(saved[key], "shape", None):
                    weights[key] = saved[key]
            checkpoint = checkpoint | {"state_dict": weights}
        name = f"step {checkpoint['global_step']} of {run}"
        if trainer.is_global_zero:
            warn(f"this fit() had ended, so it only loads the weights of a later one, from {name}")
        return name, checkpoint
