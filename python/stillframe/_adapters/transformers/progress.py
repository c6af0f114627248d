"""What a Trainer knows of its run, beside the model, the optimizer and the data."""

import dataclasses
import json
import time
from collections import defaultdict
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from stillframe._adapters.resume_argument import ResumeArgument
from stillframe._adapters.transformers.internals import (
    COUNTERS,
    FIRST_STEP,
    LAST_LOGGED,
    LOGGED_LOSS,
    LOSS,
    kept_eval_loaders,
)
from stillframe._arrays.torch.loaders.facts import start_workers
from stillframe._arrays.torch.loaders.position import resting_workers, resume_workers
from stillframe._binding.errors import unstorable, warn
from stillframe._tree.encode import Encoder
from stillframe._tree.json_text import Rendered, to_json

# The fields of TrainerState that come from this job's arguments, or are stored apart.
_LEFT_OUT = {
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
    *("train_batch_size", "is_local_process_zero", "is_world_process_zero"),
    *("log_history", "stateful_callbacks"),
}


def _plain(value: Any, path: str) -> Any:
    """As it would come back from trainer_state.json, with arrays allowed too."""
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise unstorable(path, f"it is not plain data ({error}). Use numbers and text") from None


def _bare(metric: list[Any]) -> tuple[str, Any]:
    return str(metric[0]).removeprefix("eval_"), metric[1]


class _History:
    """Encodes only the new entries, or each snapshot of a long run would cost more."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []
        self._rendered = Rendered([])

    def rendered(self, history: list[dict[str, Any]]) -> Rendered:
        if not self._still_begins(history):
            self._entries, self._rendered = [], Rendered([])
        if new := history[len(self._entries) :]:
            text = to_json(Encoder().encode_all(_plain(new, "the log history")))
            before = self._rendered.text[:-1] + "," if self._entries else "["
            self._rendered.text = before + text[1:]
            self._entries += map(dict, new)
        return self._rendered

    def _still_begins(self, history: list[dict[str, Any]]) -> bool:
        try:
            return history[: len(self._entries)] == self._entries
        except (ValueError, RuntimeError):  # an array was replaced, and has no truth value
            return False


class Progress:
    def __init__(self, trainer: Any, shape: dict[str, Any], argument: ResumeArgument) -> None:
        self.epoch = 0  # the one that a resumed run enters
        self.best: int | None = None  # the step that has the tag
        self.has_other_metric = False  # than the snapshot chose its best by
        self._metric = [trainer.args.metric_for_best_model, trainer.args.greater_is_better]
        self.earlier_seconds = 0.0
        self.shape = self.saved_shape = shape  # all that gives a count of batches its meaning
        self.saved_argument: list[Any] | None = None
        self._trainer, self._argument = trainer, argument
        self._history = _History()
        self._started = time.time()
        self._counters: dict[str, Any] = {}
        self._loss = torch.zeros((), device=trainer.args.device)  # the sum since the latest log
        self._owes_loss = False  # whether that is the snapshot's, and Trainer's own sum lacks it

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        names = (field.name for field in dataclasses.fields(trainer.state))
        fields = {name: getattr(trainer.state, name) for name in names if name not in _LEFT_OUT}
        counters = {name: getattr(trainer, name, 0) for name in (*COUNTERS, FIRST_STEP)}
        return {
            "epoch": self.epoch,
            "best": self.best,
            "metric": self._metric,
            "seconds": self.earlier_seconds + time.time() - self._started,
            "shape": self.shape,
            "began_with": self._argument.record,
            "state": _plain(fields, "the TrainerState"),
            "log_history": self._history.rendered(trainer.state.log_history),
            # The loss stays a tensor, since reading it would wait for the GPU.
            "counters": counters | {LOSS: self._loss},
            "evaluation_workers": list(kept_eval_loaders(trainer)),
            "evaluation_random": {
                key: resting_workers(loader) for key, loader in kept_eval_loaders(trainer).items()
            },
            "callbacks": {
                name: [callback.state() for callback in callbacks]
                for name, callbacks in self._callbacks().items()
            },
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch, self.best, self.saved_shape = saved["epoch"], saved["best"], saved["shape"]
        self.has_other_metric = _bare(saved.get("metric", self._metric)) != _bare(self._metric)
        self.saved_argument = saved.get("began_with")
        self.earlier_seconds, self._counters = saved["seconds"], saved["counters"]
        vars(self._trainer.state).update(saved["state"], log_history=saved["log_history"])
        datasets = self._trainer.eval_dataset
        names = {name: name for name in datasets} if isinstance(datasets, dict) else {"eval": None}
        for key in saved["evaluation_workers"]:
            if key in names and datasets is not None:
                loader = self._trainer.get_eval_dataloader(names[key])
                resume_workers(loader, saved.get("evaluation_random", {}).get(key))
                start_workers(loader)
        for name, callbacks in self._callbacks().items():
            states = saved["callbacks"].get(name, [])
            if len(states) < len(callbacks):
                warn(f"the snapshot has no state for this {name}, which starts anew")
            for callback, state in zip(callbacks, states, strict=False):
                self._load_callback(callback, state)

    def begin(self, *, has_finished: bool) -> None:
        """Once Trainer has set its counters to zero."""
        self._started = time.time()
        counters, self._counters = self._counters, {}
        if counters:
            self._loss.copy_(torch.as_tensor(counters.pop(LOSS)))
            self._owes_loss = True
            if has_finished:
                counters[LOGGED_LOSS] += self._loss.item()
            vars(self._trainer).update(counters)

    def with_earlier_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Trainer's sum may be a local variable, so the snapshot's goes in with the first loss."""
        if not self._owes_loss:
            return loss
        self._owes_loss, trainer = False, self._trainer
        if trainer.args.logging_nan_inf_filter and not loss.isfinite():
            # Trainer would put the mean so far in its place.
            loss = self._loss / (1 + trainer.state.global_step - getattr(trainer, LAST_LOGGED))
        return self._loss + loss

    def see_loss(self, total: torch.Tensor) -> None:
        """Trainer's sum, before it is logged. A resumed epoch may have had no batch left."""
        if self._owes_loss:
            total += self._loss
        self._loss, self._owes_loss = total, False

    def _callbacks(self) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                found[type(callback).__name__].append(callback)
        return found

    def _load_callback(self, callback: Any, state: dict[str, Any]) -> None:
        """In place, since the program may hold it, and its place in the list matters."""
        if self._trainer.args.restore_callback_states_from_checkpoint:
            vars(callback).update(vars(type(callback)(**state.get("args", {}))))
        elif repr(callback.state().get("args")) != repr(state.get("args")):
            warn(
                f"{type(callback).__name__} has other arguments than in the snapshot, and keeps "
                "them. To take the snapshot's, set restore_callback_states_from_checkpoint=True"
            )
        for name, value in state.get("attributes", {}).items():
            setattr(callback, name, value)
