"""Whether a live tensor and a saved one are alike."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from . import _frameworks
from ._decode import Composite, Stored


def why_not(live: Any, saved: Any) -> str | None:
    """Why the live tensor cannot take the saved one's values in place, if it cannot."""
    framework = _frameworks.of_array(live)
    if not framework or not isinstance(saved, (Stored, Composite)):
        return f"is {describe(live)} here, and {describe(saved)} in the snapshot"
    if framework.is_unfillable(live):
        return "cannot be filled in place. Keep it as None, in a dict within the state"
    ours = _taken_apart(live)
    if isinstance(saved, Composite) or ours:
        if not (ours and isinstance(saved, Composite) and _same_recipe(ours, saved)):
            return (
                f"is {describe(ours or live)} here, and another {describe(saved)} in the snapshot"
            )
        problems = (why_not(ours.parts[n], part) for n, part in saved.parts.items())
        return next(filter(None, problems), None)
    if (framework.dtype_name(live), tuple(live.shape)) != (saved.dtype, saved.whole_shape):
        return f"is {describe(live)} here, and {describe(saved)} in the snapshot"
    live = box_of(live)[0]
    if live.itemsize != saved.item_bytes:
        return "has items of another size in the snapshot"
    memory = framework.memory_of(live)
    if memory and saved.span_bytes and _repeats_more(memory.strides, saved):
        return "repeats one item along a dimension here, and not in the snapshot. Clone it"
    problem: str | None = framework.why_not_writable(live)
    return problem


def _repeats_more(strides: Sequence[int], saved: Stored) -> bool:
    return any(
        size > 1 and ours == 0 and theirs != 0
        for size, ours, theirs in zip(saved.shape, strides, saved.strides, strict=True)
    )


def box_of(live: Any) -> tuple[Any, tuple[int, ...]]:
    """The part of a tensor that this process holds, and where it starts; () if it has all."""
    box = _frameworks.if_in_use("torch") and _frameworks.named("torch_shards").box_of(live)
    return box or (live, ())


def memory_of(live: Any) -> Any:
    framework = _frameworks.of_array(live)
    return framework and framework.memory_of(box_of(live)[0])


def _taken_apart(live: Any) -> Composite | None:
    framework = _frameworks.of_array(live)
    if not framework or not framework.is_composite(box_of(live)[0]):
        return None
    parts: Composite = _frameworks.named("torch_composites").take_apart(live, "the state")
    return parts


def _same_recipe(ours: Composite, theirs: Composite) -> bool:
    return (
        (ours.kind, ours.parts.keys()) == (theirs.kind, theirs.parts.keys())
        and not holds_tensors(theirs.details)
        and ours.details == theirs.details
    )


def pairs(live: Any, saved: Any) -> Iterator[tuple[Any, Stored]]:
    ours = _taken_apart(live)
    if not ours:
        yield live, saved
        return
    for name, part in ours.parts.items():
        yield from pairs(part, saved.parts[name])


def children(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple, deque)) else ()


def child(value: Any, key: Any) -> Any:
    if isinstance(value, dict):
        return value.get(key)
    fits = isinstance(value, (list, tuple, deque)) and isinstance(key, int)
    return value[key] if fits and 0 <= key < len(value) else None


def holds_tensors(saved: Any) -> bool:
    return isinstance(saved, (Stored, Composite)) or any(map(holds_tensors, children(saved)))


def describe(value: Any) -> str:
    if isinstance(value, Stored):
        return f"{value.dtype}{list(value.whole_shape)}"
    if isinstance(value, Composite):
        return f"{value.kind}{list(value.details.get('shape', ()))}"
    framework = _frameworks.of_array(value)
    if framework and not framework.is_unfillable(value):
        return f"{framework.dtype_name(value)}{list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
