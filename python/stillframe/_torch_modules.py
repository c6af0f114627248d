"""A module's state_dict(), several times faster for the ordinary modules in it."""

from collections import OrderedDict
from typing import Any

import torch

_Module = torch.nn.Module
_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")


def module_state(module: Any) -> Any:
    """With its parameters as themselves, which is faster and tells them from buffers."""
    if type(module).state_dict is not _Module.state_dict or "state_dict" in vars(module):
        return module.state_dict()
    with torch.no_grad():
        if module._state_dict_hooks:
            # Such a hook may return another dict.
            return module.state_dict(keep_vars=True)
        state: Any = OrderedDict()
        state._metadata = OrderedDict()
        _add(module, "", state, _Versions())
        return state


class _Versions(dict[type, int | None]):
    """Each class's version, or None if it saves in its own way."""

    def __missing__(self, kind: Any) -> int | None:
        ordinary = all(getattr(kind, name) is getattr(_Module, name) for name in _SAVING)
        version = self[kind] = kind._version if ordinary else None
        return version


def _add(module: Any, prefix: str, state: Any, versions: _Versions) -> None:
    version, own = versions[type(module)], module.__dict__
    if (
        version is None
        or own["_state_dict_hooks"]
        or own["_state_dict_pre_hooks"]
        or "state_dict" in own
        or "_save_to_state_dict" in own
    ):
        module.state_dict(destination=state, prefix=prefix, keep_vars=True)
        return
    state._metadata[prefix[:-1]] = {"version": own.get("_version", version)}
    for name, parameter in own["_parameters"].items():
        if parameter is not None:
            state[prefix + name] = parameter
    for name, buffer in own["_buffers"].items():
        if buffer is not None and name not in own["_non_persistent_buffers_set"]:
            state[prefix + name] = buffer
    for name, child in own["_modules"].items():
        if child is not None:
            _add(child, f"{prefix}{name}.", state, versions)
