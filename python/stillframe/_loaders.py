"""What following a data position needs to know of any loader, under any framework."""

from typing import Any


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def has_workers(loader: Any) -> bool:
    """Persistent ones, which have been started."""
    return _keeps_workers(loader) and getattr(loader, "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw a seed at their first pass alone, which must not be a later one."""
    if _keeps_workers(loader) and not has_workers(loader):
        iter(getattr(loader, "base_dataloader", loader))


def _keeps_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))
