"""Lets DDP add up gradients after a restore as it would have without one.

DDP lays its buckets out anew after its first backward pass, in the order that the gradients came.
The layout decides in which order ranks are summed, so with over two, a resumed run's first step
would round differently. So that order is stored, and played to a new DDP with gradients of zero.
"""

import gc
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from stillframe._arrays.torch.objects import unwrapped
from stillframe._binding.errors import warn


class GradientOrder:
    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._parameters = [
            parameter
            for name, parameter in ddp.module.named_parameters()
            if parameter.requires_grad and name not in ddp.parameters_to_ignore
        ]
        self._seen: dict[int, None] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._note, number))
            for number, parameter in enumerate(self._parameters)
        ]

    def _note(self, number: int, parameter: torch.Tensor) -> None:
        self._seen.setdefault(number)

    def get(self) -> list[int] | None:
        """None until a backward pass has run."""
        if len(self._seen) < len(self._parameters):
            return None
        self.close()
        return list(self._seen)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def play(self, order: Any) -> None:
        """A collective on the job's own group."""
        if not order or self._seen or self._ddp._has_rebuilt_buckets:
            return
        obstacle = _obstacle(self._ddp, self._parameters)
        if not obstacle and sorted(order) != list(range(len(self._parameters))):
            obstacle = "other parameters than in the snapshot"
        if obstacle:
            warn(
                f"DDP has {obstacle}, so its first step may round differently than in a run that "
                "never stopped. With find_unused_parameters=True and no static_graph it would not"
            )
            return
        gradients = [parameter.grad for parameter in self._parameters]
        self._ddp.reducer.prepare_for_backward([])
        for parameter in map(self._parameters.__getitem__, order):
            parameter.grad = None
            torch.autograd.backward(parameter, torch.zeros_like(parameter))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient


def _obstacle(ddp: Any, parameters: list[Any]) -> str | None:
    """What would take a gradient of zero for a real one."""
    if ddp.static_graph or any(getattr(m, "sparse", None) is True for m in ddp.module.modules()):
        return "a static graph or sparse gradients"
    hooked = any(
        p._backward_hooks or len(p._post_accumulate_grad_hooks or ()) > 1 for p in parameters
    )
    stateful = any(
        state is not None and not isinstance(state, torch.distributed.ProcessGroup)
        for _, state in ddp._comm_hooks
    )
    if hooked or stateful or any(hasattr(p, "_in_backward_optimizers") for p in parameters):
        return "hooks on its gradients"
    return None


def gradient_orders(state: Mapping[str, Any]) -> dict[str, GradientOrder]:
    """By name in the state, which often holds the bare model and not the DDP around it."""
    modules = {name: unwrapped(m) for name, m in state.items() if isinstance(m, torch.nn.Module)}
    if not modules:
        return {}
    orders = {}
    for ddp in (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)):
        if not hasattr(ddp, "reducer") or (ddp.find_unused_parameters and not ddp.static_graph):
            continue
        name = next((name for name, module in modules.items() if module is unwrapped(ddp)), None)
        if name is not None and ddp.process_group.size() > 2:
            orders[name] = GradientOrder(ddp)
    return dict(sorted(orders.items()))
