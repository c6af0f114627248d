"""Refuses the strategies whose state a snapshot would not hold in full."""

from typing import Any

from stillframe._adapters.lightning.internals import is_a, is_lightnings
from stillframe._binding.errors import UsageError

_KNOWN = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_REFUSED = ("DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")
# A snapshot reads the model and the optimizers themselves, and so passes these by.
_GATHERING = ("lightning_module_state_dict", "optimizer_state")
_REMEDY = "Use one device, DDP, or ModelParallelStrategy with fully_shard()"


def check_strategy(strategy: Any) -> None:
    name = type(strategy).__name__
    if not is_a(strategy, *_KNOWN) or is_a(strategy, *_REFUSED):
        raise UsageError(
            f"{name} keeps the state where stillframe cannot read it in place. {_REMEDY}"
        )
    for method in _GATHERING:
        if not is_lightnings(getattr(strategy, method)):
            raise UsageError(
                f"{name} collects the state with its own {method}(), and stillframe reads the "
                f"state in place. {_REMEDY}, and change the checkpoint in on_save_checkpoint()"
            )
