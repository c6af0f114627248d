"""Whether a live value and a saved one are alike."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stillframe._arrays import backends
from stillframe._tree import classes, configs
from stillframe._tree.decode import Composite, Stored, Unknown


def why_not(live: Any, saved: Any) -> str | None:
    """Why the live tensor cannot take the saved one's values in place, if it cannot."""
    framework = backends.of_array(live)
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
        problems = (why_not(*pair) for pair in _paired_parts(ours, saved))
        return next(filter(None, problems), None)
    if (framework.dtype_name(live), tuple(live.shape)) != (saved.dtype, saved.whole_shape):
        return f"is {describe(live)} here, and {describe(saved)} in the snapshot"
    live = box_of(live)[0]
    if live.itemsize != saved.item_bytes:
        return "has items of another size in the snapshot"
    memory = framework.memory_of(live)
    if memory and saved.span_bytes and _repeats_more(memory.strides, saved):
        return "repeats one item along a dimension here, and not in the snapshot. Clone it"
    return framework.why_not_writable(live)


def _repeats_more(strides: Sequence[int], saved: Stored) -> bool:
    return any(
        size > 1 and ours == 0 and theirs != 0
        for size, ours, theirs in zip(saved.shape, strides, saved.strides, strict=True)
    )


def box_of(live: Any) -> tuple[Any, tuple[int, ...]]:
    """The part of a tensor that this process holds, and where it starts; () if it has all."""
    training = backends.training_in_use()
    return (training.box_of(live) if training else None) or (live, ())


def memory_of(live: Any) -> Any:
    framework = backends.of_array(live)
    return framework and framework.memory_of(box_of(live)[0])


def _taken_apart(live: Any) -> Composite | None:
    framework = backends.of_array(live)
    if not framework or not framework.is_composite(box_of(live)[0]):
        return None
    return backends.training().take_apart(live, "the state")


def _same_recipe(ours: Composite, theirs: Composite) -> bool:
    alike = (ours.kind, ours.parts.keys()) == (theirs.kind, theirs.parts.keys())
    return alike and same(ours.details, theirs.details, _agree_in_recipe)


def _agree_in_recipe(ours: Any, theirs: Any) -> bool:
    """A rank may have moved to another device."""
    if isinstance(theirs, (Stored, Composite)):
        return bool(backends.of_array(ours))
    return type(ours) is type(theirs) is sys.modules["torch"].device


def _paired_parts(ours: Composite, theirs: Composite) -> Iterator[tuple[Any, Any]]:
    """With the tensors among a subclass's attributes."""

    def within(live: Any, saved: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(saved, (Stored, Composite)):
            yield live, saved
        for key, item in (entries(saved) or {}).items():
            yield from within(child(live, key), item)

    return within([ours.parts, ours.details], [theirs.parts, theirs.details])


def pairs(live: Any, saved: Any) -> Iterator[tuple[Any, Stored]]:
    """For two in which why_not() has found no fault."""
    ours = None if isinstance(saved, Stored) else _taken_apart(live)
    if not ours:
        yield live, saved
        return
    for pair in _paired_parts(ours, saved):
        yield from pairs(*pair)


def has_other_indices(live: Any, saved: Any) -> bool:
    """Whether two sparse tensors are alike but for their parts, which so must be replaced."""
    if not isinstance(saved, Composite) or not backends.training().is_sparse(live):
        return False
    ours, values = _taken_apart(live), saved.parts.get("values")
    assert ours
    here = ours.kind, tuple(live.shape), backends.training().dtype_name(live)
    there = saved.kind, saved.details.get("shape"), getattr(values, "dtype", None)
    return here == there and not live.is_meta and bool(why_not(live, saved))


# ---- Containers ----


def entries(value: Any) -> dict[Any, Any] | None:
    """The items of any container that has keys or positions, and else None."""
    kind = type(value)
    if configs.is_config(kind):
        value = configs.plain(value)
    elif classes.is_record(kind):
        return classes.fields_of(value)
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if type(value) in (list, tuple, deque) else None


def contents(value: Any) -> Any:
    """A record's fields or a config's items, in a new dict or list. None for anything else."""
    if configs.is_config(type(value)):
        return configs.plain(value)
    is_record = classes.is_record(type(value)) and not backends.stateful(value)
    return classes.fields_of(value) if is_record else None


def with_contents(value: Any, items: Any) -> Any:
    """What is stored as `value` would be, had it these contents()."""
    return items if configs.is_config(type(value)) else classes.make(type(value), items)


def is_immutable(container: Any) -> bool:
    kind = type(container)
    return kind is tuple or (classes.is_record(kind) and not classes.is_mutable_record(kind))


def children(value: Any) -> Any:
    return value if type(value) in (list, tuple, deque) else (entries(value) or {}).values()


def child(value: Any, key: Any) -> Any:
    if type(value) not in (list, tuple, deque):
        return (entries(value) or {}).get(key)
    return value[key] if isinstance(key, int) and 0 <= key < len(value) else None


def at(tree: Any, path: str) -> Any:
    """None if there is no such item."""
    if isinstance(tree, (dict, Mapping)) and path in tree:
        return tree[path]
    word, _, rest = path.partition("/")
    items = tree if isinstance(tree, Mapping) else entries(tree) or {}
    item = items.get(word, items.get(int(word)) if word.isdecimal() else None)
    return at(item, rest) if rest else item


def same(ours: Any, theirs: Any, agree: Callable[[Any, Any], bool] = operator.is_) -> bool:
    """Equal in type and value, with a config taken for its items. It calls no record's __eq__."""
    if ours is theirs or agree(ours, theirs):
        return True
    ours, theirs = (configs.plain(v) if configs.is_config(type(v)) else v for v in (ours, theirs))
    if type(ours) is not type(theirs) or backends.of_array(ours):
        return False
    items, others = entries(ours), entries(theirs)
    if items is None or others is None:
        return bool(
            ours == theirs or (isinstance(ours, float) and ours != ours and theirs != theirs)
        )
    return items.keys() == others.keys() and all(same(items[k], others[k], agree) for k in items)


def without_wrappers(name: Any) -> str:
    """A module's entry, less what torch.compile and DDP add to its name."""
    return ".".join(word for word in str(name).split(".") if word not in ("_orig_mod", "module"))


def holds_tensors(saved: Any) -> bool:
    return isinstance(saved, (Stored, Composite)) or any(map(holds_tensors, children(saved)))


def describe(value: Any) -> str:
    if isinstance(value, Stored):
        return f"{value.dtype}{list(value.whole_shape)}"
    if isinstance(value, Composite):
        return f"{value.kind}{list(value.details.get('shape', ()))}"
    if isinstance(value, Unknown):
        return f"a {value.kind:.200} (which {value.cause})"
    framework = backends.of_array(value)
    if framework and not framework.is_unfillable(value):
        return f"{framework.dtype_name(value)}{list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
