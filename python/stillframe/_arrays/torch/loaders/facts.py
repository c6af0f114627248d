"""What following a data position needs to know of any loader, under any framework."""

from collections.abc import Iterator, Mapping
from typing import Any


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def iterator_of(loader: Any) -> Any:
    """The one that the loader keeps, if it has a state or persistent workers."""
    return getattr(loader, "_iterator", None)


def has_workers(loader: Any) -> bool:
    """Persistent ones, which have been started."""
    return _keeps_workers(loader) and iterator_of(loader) is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw a seed at their first pass alone, which must not be a later one."""
    if _keeps_workers(loader) and not has_workers(loader):
        iter(getattr(loader, "base_dataloader", loader))


def stop_workers(loader: Any) -> None:
    getattr(loader, "base_dataloader", loader)._iterator = None


def _keeps_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def samplers_of(loader: Any) -> Iterator[Any]:
    """From the outermost to the one that it wraps in the end."""
    sampler, seen = loader._index_sampler, set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        inner = getattr(sampler, "sampler", None)
        sampler = getattr(sampler, "batch_sampler", None) if inner is None else inner


def change_in(shape: Mapping[str, Any], saved: Mapping[str, Any] | None) -> str | None:
    """How a loader differs from the snapshot's, as far as the snapshot says."""
    for name, value in shape.items():
        if (before := (saved or {}).get(name, value)) != value:
            return f"has {value} as its {name} here, and {before} in the snapshot"
    return None
