"""Refuses, before any training, what a snapshot could not store or a restore could not put back."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import UsageError, unstorable
from stillframe._core import random_state
from stillframe._core.tokenizers import WithoutTokenizers
from stillframe._tree import classes
from stillframe._tree.encode import Encoder, dry_run_of
from stillframe._tree.matching import entries, is_immutable

_MAX_DIMENSIONS = 64
# The keys that mark the state_dict() of an optimizer, a scheduler and a GradScaler.
_COPY_KEYS = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"scale", "_growth_tracker"})


def check_state(state: Any) -> Encoder:
    """Returns the dry run, which knows what the state holds."""
    if not isinstance(state, Mapping) or not all(type(name) is str for name in state):
        raise UsageError(
            f"the state is a {type(state).__name__} that does not map names to things. Pass a "
            'dict, such as {"model": model, "optim": optim}'
        )
    state = WithoutTokenizers(state)
    check_wrappers(state)
    encoder = dry_run_of(state)
    for name, value in state.items():
        _check_entry(name, value)
    # The dry run passes over what is inside the modules, optimizers and objects.
    for name, value in state.items():
        _check_part(value, name)
    return encoder


def check_wrappers(state: Mapping[str, Any]) -> None:
    if training := backends.training_in_use():
        training.refuse_hidden_state(state)


def copied_states(value: Any, path: str = "") -> dict[str, list[Any]]:
    """The dicts in a state that a state_dict() made, each as a list of itself and its values."""
    if type(value) is dict and any(keys <= value.keys() for keys in _COPY_KEYS):
        return {path: [value, *value.values()]}
    inner = ((f"{path}/{key}".lstrip("/"), v) for key, v in value.items() if type(v) is dict)
    return {at: parts for where, v in inner for at, parts in copied_states(v, where).items()}


def _check_entry(name: str, value: Any) -> None:
    """An entry at the top has no container that could take a new value in its place."""
    found = _first_immutable(value, name)
    if found and found[0] == name:
        raise UsageError(
            f"state[{name!r}] is a bare {type(value).__name__}, which cannot change or be "
            f"restored in place. Pass it as step(n, extra={{{name!r}: ...}}), and read it back "
            "from ckpt.extra"
        )
    if found:
        raise UsageError(
            f"{found[0]} is a bare {type(found[1]).__name__} in a {type(value).__name__}, which "
            f"cannot change or be restored in place. Put state[{name!r}] inside a dict or a list"
        )


def _first_immutable(value: Any, path: str) -> tuple[str, Any] | None:
    if value is None or backends.of_array(value) or backends.stateful(value):
        return None
    if isinstance(value, (set, bytearray)):
        return None
    items = entries(value)
    if items is None:
        return path, value
    parts = items.items() if is_immutable(value) else ()
    return next(filter(None, (_first_immutable(v, f"{path}/{key}") for key, v in parts)), None)


def _check_part(value: Any, path: str) -> None:
    if framework := backends.of_array(value):
        if framework.NAME == "numpy" and (problem := framework.why_not_writable(value)):
            raise unstorable(path, f"it {problem}, so a restore could not fill it. Use a copy")
        _check_state(lambda: value, path)
    elif stateful := backends.stateful(value):
        get = _on_a_copy(stateful.get)
        if training := backends.training_in_use():
            readers = training.readers(value, get, path)
        else:
            readers = [(path, get)]
        for where, read in readers:
            _check_state(read, where)
    else:
        items = entries(value) or {}
        for key, item in items.items():
            if type(item) not in classes.ATOMS:
                _check_part(item, f"{path}/{key}")


def _on_a_copy(get: Any) -> Any:
    """So that a state_dict() that sets attributes, such as a count, leaves no trace."""
    owner = getattr(get, "__self__", None)
    if not isinstance(get, MethodType) or hasattr(type(owner), "__del__"):
        return get
    try:
        copy = object.__new__(type(owner))
        classes.set_fields(copy, classes.fields_of(owner))
    except (TypeError, AttributeError):  # a part of it is written in C
        return get
    return MethodType(get.__func__, copy)


def _check_state(read: Callable[[], Any], path: str) -> None:
    random = random_state.capture()
    try:
        state = read()
    except Exception:
        return  # it may have no state until training begins
    finally:
        if (before := random()) != random_state.state():
            random_state.set_state(before)
    encoder = Encoder(dry_run=True)
    encoder.allows_unfilled = True
    encoder.encode_all(state, path)
    for name, (_, shape, *_) in zip(encoder.names, encoder.layouts, strict=True):
        if len(shape) > _MAX_DIMENSIONS:
            raise unstorable(name, f"it has over {_MAX_DIMENSIONS} dimensions. Reshape it")
