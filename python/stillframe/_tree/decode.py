"""The stored JSON back to values, with a placeholder for each tensor. It runs no stored code."""

import itertools
import json
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import DamagedError, Error
from stillframe._tree import classes, standard
from stillframe._tree.encode import FACTORIES

NUMBER_FORMATS = {"float32": "<f", "int32": "<i"}  # of the rows that stand for numbers
_VALUES_IN_ROWS = {"$bytes_row": bytes, "$bytearray_row": bytearray, "$number": bytes}


@dataclass(slots=True)
class Stored:
    """A tensor that has not been read yet: a view of one of the snapshot's buffers."""

    name: str
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int
    buffer: int
    offset_bytes: int
    span_bytes: int
    rank: int = 0  # whose part holds it
    global_shape: tuple[int, ...] | None = None  # for a shard, as is `offset`
    offset: tuple[int, ...] | None = None
    framework: str = "torch"
    options: dict[str, Any] = field(default_factory=dict)
    # Where a rank's shard is several boxes: all of them for the first, and none for the others.
    boxes: "list[Stored] | None" = field(default=None, repr=False, compare=False)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if self.global_shape is None else self.global_shape


@dataclass(slots=True)
class Composite:
    """A tensor made of others: a sparse one, or a subclass such as quantised optimizer state."""

    kind: str
    parts: dict[str, Any]
    details: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Scalar:
    """A 0-d tensor of `extra`, which holds it as a number."""

    number: Any
    dtype: str
    device: int


@dataclass(slots=True)
class InManifest:
    """Stands in a commit for an `extra` that was too large for it."""

    rank: int


class _UnknownKeyError(Exception):
    pass


@dataclass(eq=False, slots=True)
class Unknown:
    """A value that this program cannot rebuild. That is an error only once it is asked for."""

    kind: str
    cause: str
    remedy: str
    fields: dict[str, Any] | None = None

    def __hash__(self) -> int:
        """So that the dict or the set that has it as a key becomes unknown as a whole."""
        raise _UnknownKeyError(self)


class _Fields(dict[str, Any]):
    """Shows a record whose class is unknown, also as a key."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def _ordered_dict(node: dict[str, Any]) -> Any:
    value = OrderedDict(node["$ordered"].items())
    if "metadata" in node:
        names = _list(node.get("version_1", []))
        versions = OrderedDict((name, {"version": 1}) for name in names)
        versions.update(node["metadata"].items())
        value._metadata = versions  # type: ignore[attr-defined]
    return value


_PLAIN: dict[str, Callable[[dict[str, Any]], Any]] = {
    "$int": lambda n: int(n["$int"], 16),
    "$float": lambda n: struct.unpack(">d", bytes.fromhex(n["$float"]))[0],
    "$complex": lambda n: complex(*_list(n["$complex"])),
    "$str": lambda n: bytes.fromhex(n["$str"]).decode(errors="surrogatepass"),
    "$bytes": lambda n: bytes.fromhex(n["$bytes"]),
    "$bytearray": lambda n: bytearray.fromhex(n["$bytearray"]),
    "$range": lambda n: range(*_list(n["$range"])),
    "$tuple": lambda n: tuple(_list(n["$tuple"])),
    "$set": lambda n: set(_list(n["$set"])),
    "$frozenset": lambda n: frozenset(_list(n["$frozenset"])),
    "$deque": lambda n: deque(_list(n["$deque"]), n["maxlen"]),
    "$dict": lambda n: dict(map(_list, _list(n["$dict"]))),
    "$ordered": _ordered_dict,
    "$counter": lambda n: Counter(dict(n["$counter"].items())),
    "$defaultdict": lambda n: defaultdict(FACTORIES.get(n["factory"]), n["$defaultdict"].items()),
    "$composite": lambda n: Composite(
        n["$composite"], dict(n["parts"].items()), n["details"], dict(n.get("options", {}).items())
    ),
    "$python": lambda n: standard.BUILDERS[_list(n["$python"])[0]](*n["$python"][1:]),
    "$scalar": lambda n: backends.named("numpy").decode_value(*_list(n["$scalar"])),
    "$torch": lambda n: backends.training().decode_value(*_list(n["$torch"])),
}


def _list(value: Any) -> list[Any]:
    """A stored range in a list's place could ask for any amount of memory."""
    if type(value) is not list:
        raise TypeError(f"a {type(value).__name__} stands where a list should")
    return value


def _consecutive(node: dict[str, Any], tensors: Sequence[Stored]) -> dict[Any, Any]:
    rows = map(tensors.__getitem__, itertools.count(node["$tensors"]))
    if "inner" not in node:
        return {key: next(rows) for key in _list(node["keys"])}
    return {
        key: {inner: next(rows) for inner in _list(node["inner"])} for key in _list(node["keys"])
    }


def _rows_in(tag: str, node: dict[str, Any]) -> int:
    if tag == "$boxes":
        return len(range(node["count"]))
    return len(_list(node["keys"])) * len(_list(node.get("inner", [None])))


def _first_box(node: dict[str, Any], tensors: Sequence[Stored]) -> Stored:
    boxes: list[Stored] = [tensors[node["$boxes"] + at] for at in range(node["count"])]
    for box in boxes:
        box.boxes, box.global_shape = [], () if node.get("scalar") else box.global_shape
    boxes[0].boxes = boxes
    return boxes[0]


def _of_a_class(tag: str, node: dict[str, Any], finder: classes.Finder, lenient: bool) -> Any:
    fields: Any = None
    try:
        if tag == "$enum":
            name, names = node[tag], [node["name"]] if "name" in node else _list(node["names"])
            shown: Any = "|".join(names)
            return classes.find_member(finder.find(name), node, names)
        if tag == "$fields":
            name, fields = node["class"], dict(node[tag].items())
            shown = _Fields(fields)
            return classes.make(finder.find(name), fields)
        terms = _list(node[tag])
        name, shown = " ".join(map(str, terms[:2])), terms[1]
        unknown = [term for term in terms if isinstance(term, Unknown)]
        if lenient and terms[0] in ("datetime", "time") and isinstance(terms[2], str):
            return " ".join(terms[1:3])
        return unknown[0] if unknown else _PLAIN[tag](node)
    except classes.NotBuiltError as error:
        return shown if lenient else Unknown(name, error.args[0], error.args[1], fields)


def decode(
    text: bytes,
    tensors: Sequence[Stored],
    what: str,
    *,
    read: Callable[[Stored, type], Any] | None = None,
    lenient: bool = False,
) -> Any:
    """`read` gives a row as bytes or a bytearray, for the plain values that are stored in rows.

    With `lenient`, for what is only shown, plain values stand for those of unknown classes.
    """
    finder, unnamed = classes.Finder(), len(tensors)
    unread = set(range(len(tensors)))

    def build(node: dict[str, Any]) -> Any:
        nonlocal unnamed
        tag = next(iter(node), "")
        if not tag.startswith("$"):
            return node
        if tag in ("$tensor", "$array"):
            stored = tensors[node.pop(tag)]
            stored.framework = "torch" if tag == "$tensor" else "numpy"
            stored.options = node
            return stored
        if tag in ("$tensors", "$boxes"):
            # A few bytes name many rows here, so repeats could take any amount of memory.
            unnamed -= _rows_in(tag, node)
            if unnamed < 0:
                raise ValueError("they name more tensors than there are")
            return (_first_box if tag == "$boxes" else _consecutive)(node, tensors)
        if tag in _VALUES_IN_ROWS:
            unread.remove(node[tag])  # Each repeat would take the row's size in memory.
            stored = tensors[node[tag]]
            assert read
            raw = read(stored, _VALUES_IN_ROWS[tag])
            return struct.unpack(NUMBER_FORMATS[stored.dtype], raw)[0] if tag == "$number" else raw
        if tag == "$in_manifest":
            return None if lenient else InManifest(node[tag])
        if tag == "$item":
            scalar = Scalar(node[tag], node["dtype"], node["device"])
            return scalar.number if lenient else scalar
        if isinstance(node[tag], Unknown):
            return node[tag]
        if tag in ("$enum", "$fields", "$python"):
            return _of_a_class(tag, node, finder, lenient)
        if tag not in _PLAIN:
            raise Error(f"{what} was written by a newer stillframe. Upgrade to read it")
        try:
            return _PLAIN[tag](node)
        except _UnknownKeyError as error:
            return error.args[0]

    try:
        return json.loads(text, object_hook=build)
    except Error:
        raise
    except Exception as error:
        raise DamagedError(
            f"cannot load {what}: its values are malformed ({error!r:.200}). Name another step"
        ) from error


def rebuild(value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """A copy of a container with convert(key, item) for each item. Other values pass through."""
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():
            copy[key] = convert(key, item)
        if hasattr(value, "_metadata"):
            copy._metadata = value._metadata  # type: ignore[attr-defined]
        return copy
    if type(value) in (list, tuple, deque):
        items = [convert(index, item) for index, item in enumerate(value)]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    if isinstance(value, Unknown):
        raise Error(f"the snapshot holds a {value.kind:.200}, which {value.cause}. {value.remedy}")
    if classes.is_record(type(value)):
        fields = classes.fields_of(value)
        return classes.make(type(value), {key: convert(key, v) for key, v in fields.items()})
    return value


def without_ranges(value: Any) -> Any:
    """For what stillframe stores beside the state, whose lists it goes through to their ends."""
    if isinstance(value, range):
        raise TypeError("a range stands where a list should")
    return rebuild(value, lambda _, item: without_ranges(item))
