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

    def of(self, module: Any) -> int | None:
        """None too if this one module has hooks or methods of its own for saving."""
        own = module.__dict__
        if own["_state_dict_hooks"] or own["_state_dict_pre_hooks"]:
            return None
        return None if "state_dict" in own or "_save_to_state_dict" in own else self[type(module)]


def _add(module: Any, prefix: str, state: Any, versions: _Versions) -> None:
    version, own = versions.of(module), module.__dict__
    if version is None:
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


def outline(module: Any) -> tuple[list[Any], list[Any]] | None:
    """All that decides the keys and versions in module_state(), and then its values.

    It is quicker, since it builds no name. None if any module saves in its own way.
    """
    words: list[Any] = []
    tensors: list[Any] = []
    return (words, tensors) if _trace(module, words, tensors, _Versions()) else None


def _trace(module: Any, words: list[Any], tensors: list[Any], versions: _Versions) -> bool:
    # As versions.of(), whose call would cost a fifth of the walk.
    version, own = versions[type(module)], module.__dict__
    if version is None or own["_state_dict_hooks"] or own["_state_dict_pre_hooks"]:
        return False
    if "_version" in own or "state_dict" in own or "_save_to_state_dict" in own:
        return False
    words.append(version)
    if parameters := own["_parameters"]:
        for name, parameter in parameters.items():
            if parameter is not None:
                words.append(name)
                tensors.append(parameter)
    if buffers := own["_buffers"]:
        for name, buffer in buffers.items():
            if buffer is not None and name not in own["_non_persistent_buffers_set"]:
                words.append(name)
                tensors.append(buffer)
    if children := own["_modules"]:
        for name, child in children.items():
            if child is not None:
                words.append(name)
                if not _trace(child, words, tensors, versions):
                    return False
    words.append(None)
    return True
