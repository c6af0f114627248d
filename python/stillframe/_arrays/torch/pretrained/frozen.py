"""Checks that the base model, which an adapter's folder leaves out, is not trained."""

from typing import Any

import torch

from stillframe._arrays.torch.pretrained.models import NotExportableError, bare, ties_of
from stillframe._arrays.torch.pretrained.plan import MODEL


class FrozenBase:
    def __init__(self) -> None:
        # Each parameter by its module's table, since FSDP2 puts others in their places.
        self._parameters: list[tuple[str, dict[str, Any], str]] = []
        self._norms: list[tuple[str, Any]] = []
        self._trained: str | None = None

    def watch(self, model: Any, plan: dict[str, Any]) -> None:
        left_out = set() if MODEL in plan["weights"] else set(plan["left_out"])
        for names in ties_of(model):
            if not left_out.issuperset(names):
                left_out.difference_update(names)
        self._parameters, self._norms = [], []
        for path, module in model.named_modules():
            for key, parameter in module._parameters.items():
                name = bare(f"{path}.{key}".lstrip("."))
                if parameter is not None and name in left_out:
                    self._parameters.append((name, module._parameters, key))
            is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
            # The original of one of modules_to_save is not run.
            is_idle = path.endswith(".original_module")
            if is_norm and not is_idle and (name := bare(f"{path}.running_mean")) in left_out:
                self._norms.append((name, module))

    def check(self) -> None:
        """A weight that is frozen again keeps what it has learnt, so a finding stands."""
        trained = [name for name, table, key in self._parameters if table[key].requires_grad]
        trained += (name for name, norm in self._norms if norm.training)
        self._trained = self._trained or next(iter(trained), None)
        if self._trained:
            raise NotExportableError(
                f"it trains {self._trained}, which PEFT does not save with an adapter. Name its "
                "module in modules_to_save, or call merge_and_unload() before save_pretrained()"
            )
