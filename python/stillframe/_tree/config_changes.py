"""A config in the state is the script's word too, so an override outlasts the restore."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from stillframe._arrays import backends
from stillframe._tree.matching import contents, entries
from stillframe._tree.three_way import changes, edited, same, settings

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

# By these a mapping or a record says that it holds settings, and not how far training has come.
_ENTRIES = ("args", "cfg", "conf", "config", "hparams")
_CLASSES = ("Args", "Arguments", "Config", "ConfigDict", "CfgNode", "Options", "Settings")
_NO_SETTING = object()
_SCALER_OPTIONS = ("growth_factor", "backoff_factor", "growth_interval")


def is_scaler(value: Any) -> bool:
    return "_per_optimizer_states" in getattr(value, "__dict__", ()) and value.is_enabled()


def settings_of(config: Any) -> Any:
    if is_scaler(config):
        return {name: getattr(config, f"_{name}") for name in _SCALER_OPTIONS}
    return settings(_without_arrays(config))


def _without_arrays(value: Any) -> Any:
    """They always come from the snapshot."""
    if (items := entries(value)) is None:
        return _NO_SETTING if backends.of_array(value) else value
    kept = {key: _without_arrays(item) for key, item in items.items()}
    if isinstance(value, Sequence) and contents(value) is None:
        return (tuple if isinstance(value, tuple) else list)(kept.values())
    return list(kept.values()) if isinstance(contents(value), list) else kept


def _holds_settings(value: Any, path: str) -> bool:
    namespace = getattr(sys.modules.get("argparse"), "Namespace", ())
    if type(value).__module__.startswith("omegaconf") or isinstance(value, namespace):
        return True
    is_named = path.rpartition("/")[2] in _ENTRIES or type(value).__name__.endswith(_CLASSES)
    return is_named and entries(value) is not None


def configs_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if backends.stateful(value):
        yield from [(path, value)] * is_scaler(value)
        return
    if path and _holds_settings(value, path):
        yield path, value
        return
    for key, item in (entries(value) or {}).items():
        if not isinstance(item, (int, float, str)):
            yield from configs_in(item, f"{path}/{key}" if path else key)


def with_changes(restore: "Restore", before: Any, now: Any, saved: Any, path: str) -> Any:
    """The saved config, with the values that the script now gives differently."""
    for change in changes(before, now, settings(saved)):
        where = change.path(path)
        if not change.keys or restore.leaves(where) or same(change.saved, change.now):
            continue
        made = f"the script has changed {where} from {change.before!r:.80} to {change.now!r:.80}"
        if change.conflicts:
            restore.conflicts(f"{made}, and training has moved it to {change.saved!r:.80}", where)
        else:
            restore.say(f"{made}, and that holds")
            saved = edited(saved, change.keys, change.now)
    return saved


def merged_value(
    restore: "Restore", path: str, name: str, before: Any, now: Any, saved: Any
) -> Any:
    """The same for one setting under `path`."""
    return with_changes(restore, {name: before}, {name: now}, {name: saved}, path)[name]
