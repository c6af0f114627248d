"""The running state of torchmetrics' metrics, which their state_dict() leaves out."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

_TRACKER = "_increment_called"
# What the wrappers Running, MinMaxMetric and MetricTracker keep without declaring it
_UNDECLARED = ("_update_count", "_num_vals_seen", "min_val", "max_val", _TRACKER)


def is_tracker(module: Any) -> bool:
    return _TRACKER in vars(module) and type(module).__module__.startswith("torchmetrics")


def running_state(metric: Any) -> dict[str, Any]:
    own = vars(metric)
    return {name: own[name] for name in (*own.get("_defaults", ()), *_UNDECLARED) if name in own}


def plan_metrics(restore: "Restore", path: str, metrics: dict[str, Any], saved: Any) -> None:
    """`metrics` go by the prefix that their states have among the `saved` attributes."""
    for prefix, metric in metrics.items():
        for name, live in running_state(metric).items():
            key = prefix + name
            if key in saved and not restore.leaves(f"{path}/{key}"):
                value = restore.adopt(None, saved[key], _device_for(metric, live))
                restore.afterwards(path, partial(_set_state, restore, metric, name, value))
        if is_tracker(metric) and prefix + _TRACKER in saved:
            history = {
                key.removeprefix(prefix): restore.anew(None, value, path)
                for key, value in saved.items()
                if key.startswith(prefix) and key[len(prefix)].isdecimal()
            }
            if not restore.leaves(f"{path}/{prefix}"):
                restore.finally_do(path, partial(_set_history, restore, metric, history))


def _device_for(metric: Any, live: Any) -> Any:
    if not hasattr(metric, "device"):
        return None
    return "cpu" if isinstance(live, list) and metric.compute_on_cpu else metric.device


def _set_state(restore: "Restore", metric: Any, name: str, value: Any) -> None:
    found = restore.finished(value)
    # A collection shares one state among its metrics, and a new one updates each of them.
    vars(metric)[name] = found.clone() if isinstance(found, torch.Tensor) else found
    metric._computed = None


def _set_history(restore: "Restore", tracker: Any, history: dict[str, Any]) -> None:
    """A tracker makes a copy of its metric for each epoch."""
    epochs = {key.partition(".")[0] for key in history}
    for name in [name for name in tracker._modules if name.isdecimal() and name not in epochs]:
        del tracker._modules[name]
    for _ in epochs - tracker._modules.keys():
        tracker.increment()
    for key, value in history.items():
        owner, _, name = key.rpartition(".")
        _set_state(restore, tracker.get_submodule(owner), name, value)
