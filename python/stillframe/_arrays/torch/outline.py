"""A model's modules. Finding them again at each step would cost ten times as much."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch

from stillframe._arrays.torch.buffers import Buffers
from stillframe._arrays.torch.metrics import is_tracker

_requires_grad, _training = attrgetter("requires_grad"), itemgetter("training")


class _Tables:
    """Tells whether some dicts hold what they did. The collector lists that in a single call."""

    def __init__(self, tables: list[Any]) -> None:
        self._tables = list(filter(None, tables))
        self._contents: list[Any] = [object()]

    def note(self) -> None:
        self._contents = gc.get_referents(*self._tables)

    def are_unchanged(self) -> bool:
        now = gc.get_referents(*self._tables)
        return len(now) == len(self._contents) and all(map(is_, now, self._contents))

    def values(self) -> list[Any]:
        return [value for table in self._tables for value in table.values() if value is not None]


class Outline:
    def __init__(self, model: torch.nn.Module) -> None:
        self.named = dict(model.named_modules())
        self.modules = list(self.named.values())
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        self.metrics = {
            name: m for name, m in self.named.items() if isinstance(m, metric) or is_tracker(m)
        }
        self.norms = {n: m for n, m in self.named.items() if "track_running_stats" in vars(m)}
        # Each setting that loops put on a schedule: its module's name and attributes, and its own.
        self.rates = [
            (prefix, vars(module), name)
            for prefix, module in self.named.items()
            for name in ("p", "momentum")
            if name in vars(module) and type(module).__module__.startswith("torch.nn.")
        ]
        self.rate_places = [own for _, own, _ in self.rates], [name for _, _, name in self.rates]
        self.buffers = Buffers(self.modules)
        self.pre_hooks = [module._forward_pre_hooks for module in self.modules]
        self.parameters: list[Any] = []
        self.changes = 0  # to that list
        self.trained: list[bool] = []
        self.modes: list[bool] | None = None  # when the model was last seen in training mode
        self._attributes = [vars(m) for m in self.modules if "training" in vars(m)]
        self._children = _Tables([module._modules for module in self.modules])
        self._parameters = _Tables([module._parameters for module in self.modules])
        self._children.note()

    def is_current(self) -> bool:
        return self._children.are_unchanged()

    def look(self) -> None:
        if not self._parameters.are_unchanged():
            self._parameters.note()
            self.parameters = self._parameters.values()
            self.changes += 1
        self.trained = list(map(_requires_grad, self.parameters))
        # An evaluation puts all in eval mode, which says nothing of the layers that are frozen.
        if self.modules[0].training:
            self.modes = list(map(_training, self._attributes))

    def in_eval_mode(self) -> list[str]:
        names = (name for name, module in self.named.items() if "training" in vars(module))
        return [name for name, mode in zip(names, self.modes or (), strict=False) if not mode]

    @contextmanager
    def set_back(self, trained: list[bool], modes: list[bool] | None) -> Iterator[None]:
        """To what an earlier look found."""
        self.look()
        now = self.trained, list(map(_training, self._attributes))
        try:
            self._set(trained, modes)
            yield
        finally:
            self._set(*now)

    def _set(self, trained: list[bool], modes: list[bool] | None) -> None:
        for parameter, flag in zip(self.parameters, trained, strict=False):
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag
        for attributes, mode in zip(self._attributes, modes or (), strict=False):
            attributes["training"] = mode
