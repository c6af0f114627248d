"""A config in the state is the script's word too, so an override outlasts the restore."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _configs, _frameworks
from ._matching import entries
from ._three_way import changes, edited, same, settings

if TYPE_CHECKING:
    from ._restore import Restore


def configs_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if _frameworks.stateful(value):
        return
    namespace = getattr(sys.modules.get("argparse"), "Namespace", ())
    if path and (_configs.is_config(type(value)) or isinstance(value, namespace)):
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
