"""What the adapter adds to Trainer's logs."""

from collections.abc import Callable
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from stillframe._adapters.figures import PREFIX, figures
from stillframe._adapters.transformers.stand_ins import StandIns
from stillframe._core.checkpointer import Checkpointer

_Logs = dict[str, Any]


def add_figures(handler: Any, ckpt: Checkpointer, stand_ins: StandIns) -> None:
    """The callbacks get them beside each training loss.

    They stay out of the log history, which is a result of the run, and off the console.
    """

    def edit(owner: Any, change: Callable[[_Logs], _Logs]) -> None:
        own = owner.on_log

        def on_log(args: Any, state: Any, control: Any, logs: _Logs, **others: Any) -> Any:
            return own(args, state, control, change(logs) if "loss" in logs else logs, **others)

        stand_ins.put(owner, "on_log", on_log)

    edit(handler, lambda logs: logs | figures(ckpt))
    for callback in handler.callbacks:
        if isinstance(callback, (PrinterCallback, ProgressCallback)):
            edit(callback, lambda logs: {k: v for k, v in logs.items() if PREFIX not in str(k)})


def cover_whole_run(summary: _Logs, earlier_seconds: float) -> None:
    """In place, since train() returns it too. Its rates count the steps of every start already."""
    own = summary["train_runtime"]
    whole = summary["train_runtime"] = round(own + earlier_seconds, 4)
    for name, rate in summary.items():
        if name.endswith("per_second"):
            summary[name] = round(rate * own / whole, 3)
