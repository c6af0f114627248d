"""What a training step that was cut short leaves behind, and no snapshot replaces."""

from collections.abc import Iterable
from typing import Any


def forget_unfinished_step(optimizers: Iterable[Any], scaler: Any) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.detach().zero_()  # in place, since a CUDA graph may hold it
        if scaler is not None:
            # It lends these to a fused optimizer, and would multiply its next scale by that one.
            vars(optimizer).pop("grad_scale", None)
            vars(optimizer).pop("found_inf", None)
    # Or it would take the next gradients for unscaled.
    getattr(scaler, "_per_optimizer_states", {}).clear()
