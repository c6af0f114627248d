"""A nested state, and the flat names that torch.distributed.checkpoint gives its leaves."""

from collections.abc import Iterator
from typing import Any

from stillframe._tree.decode import Composite, Stored
from stillframe._tree.matching import child

Path = tuple[str | int, ...]


def is_tensor(saved: Any) -> bool:
    return isinstance(saved, Composite) or (
        isinstance(saved, Stored) and saved.framework == "torch"
    )


def _branches(saved: Any) -> bool:
    """A list is one value, unless it holds a dict or a tensor."""
    return isinstance(saved, dict) or (
        isinstance(saved, list) and any(is_tensor(item) or _branches(item) for item in saved)
    )


def leaves(saved: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not _branches(saved):
        yield path, saved
    elif isinstance(saved, dict):
        for key, item in saved.items():
            yield from leaves(item, (*path, str(key)))
    else:
        for index, item in enumerate(saved):
            yield from leaves(item, (*path, index))


def at(saved: Any, path: Path) -> Any:
    """None if there is nothing there."""
    for key in path:
        found = child(saved, key)
        saved = child(saved, int(key)) if found is None and str(key).isdecimal() else found
    return saved


def put(tree: Any, path: Path, value: Any) -> None:
    """Makes the dicts and lists on the way that are missing."""
    key: Any
    for depth, key in enumerate(path, 1):
        if isinstance(key, int):
            tree += [None] * (key + 1 - len(tree))
        elif key not in tree and key.isdecimal() and int(key) in tree:
            key = int(key)
        if depth == len(path):
            tree[key] = value
            return
        if (tree[key] if isinstance(tree, list) else tree.get(key)) is None:
            tree[key] = [] if isinstance(path[depth], int) else {}
        tree = tree[key]
