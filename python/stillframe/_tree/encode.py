"""Walks a state: plain values become JSON, and tensors become rows of a table."""

import ctypes
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from datetime import tzinfo
from enum import Enum
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import unstorable
from stillframe._binding.native import HOST
from stillframe._binding.table import STABLE, TRAINED, Layout, overlapping
from stillframe._tree import classes, configs, standard
from stillframe._tree.json_text import Rendered, fits_json

MAX_DEPTH = 100
MANY = 6
_ROW_BYTES = 2**16  # from this size on, bytes are a row and not hex
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}

# Takes the encoder, the value, its path and its depth.
Handler = Callable[["Encoder", Any, str, int], Any]
Memo = dict[Any, tuple[Any, Any]]


class Encoder:
    """One walk over a state, with the rows and the facts that it has found."""

    def __init__(
        self, *, stable_parameters: bool = False, trained: bool = False, dry_run: bool = False
    ) -> None:
        self.names: list[str] = []
        self.layouts: list[Layout] = []
        self.addresses: list[int] = []
        self.arrays: list[Any] = []  # what the addresses point into
        self.last_steps: list[Callable[[], None]] = []
        self.wholes: dict[int, Any] = {}  # by row, the tensors that shards are part of
        self.trained = trained
        self.parameter_flags = STABLE * stable_parameters | TRAINED * trained
        self.flags = 0  # of other tensors, at this point of the walk
        self.excused: Container[int] = ()  # the ids of parameters that may be non-finite
        self.in_module = False
        self.optimizers: dict[str, Any] = {}  # by path
        self.modules: dict[str, Any] = {}  # by path
        self.objects: dict[str, Any] = {}  # the others with a state that a dry run came across
        self.loaders: dict[str, Any] = {}  # the data loaders that a dry run came across
        self.inexact: list[str] = []  # why a resume could not be exact, with the remedy
        self.optimizer_rows: list[range] = []
        self.memo: Memo = {}
        self.earlier_memo: Memo = {}
        self._tied: set[int] | None = None
        # A dry run only checks, and calls no state_dict() that might have a side effect.
        self.dry_run = dry_run
        self.has_rows = False  # whether plain values may be rows, at this point of the walk
        self.only_prepares = False  # no snapshot follows, so nothing may wait for the GPU
        self.allows_unfilled = False  # lazy and meta tensors, which get their values later
        self.scalars: list[Any] | None = None  # in `extra`: its 0-d tensors, each with its node
        self.parameters: list[Any] = []  # those that a dry run came across

    def encode_all(self, value: Any, path: str = "") -> Any:
        tree = self.encode(value, path, 0)
        self.finish()
        return tree

    def finish(self) -> None:
        for step in self.last_steps:
            step()
        self.last_steps.clear()

    def encode(self, value: Any, path: str, depth: int) -> Any:
        return _handlers[type(value)](self, value, path, depth)

    def add(self, path: str, layout: Layout, address: int, array: Any) -> int:
        self.names.append(path)
        self.layouts.append(layout)
        self.addresses.append(address)
        self.arrays.append(array)
        return len(self.names) - 1

    def add_bytes(self, path: str, content: bytes) -> int:
        layout = (("uint8", 1), (len(content),), None, HOST, 0, None)
        address = ctypes.cast(ctypes.c_char_p(content), ctypes.c_void_p).value
        return self.add(path, layout, address or 0, content)

    def without_rows(self, handler: Handler, value: Any, path: str, depth: int) -> Any:
        """For keys and sets, which `stillframe diff` compares by their text."""
        before, self.has_rows = self.has_rows, False
        node = handler(self, value, path, depth)
        self.has_rows = before
        return node

    def flags_of(self, tensor: Any, is_parameter: bool) -> int:
        flags = self.parameter_flags if is_parameter else self.flags
        return flags & ~TRAINED if id(tensor) in self.excused else flags

    def replace(self, index: int, layout: Layout, address: int, array: Any) -> None:
        self.layouts[index], self.addresses[index] = layout, address
        self.arrays.append(array)

    def recall(self, subject: Any, facts: Any) -> Any:
        """What the walk before noted at this row, if the facts are the same. Else None."""
        known = self.earlier_memo.get((subject, len(self.names)))
        return known[1] if known and known[0] == facts else None

    def note(self, subject: Any, facts: Any, result: Any) -> None:
        """For the next walk. Neither part may refer to the state, which must be free to die."""
        self.memo[subject, len(self.names)] = facts, result

    def remembered(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """function(*arguments), or the walk before's result if it had the same at this row."""
        result = self.recall(function, arguments) or function(*arguments)
        self.note(function, arguments, result)
        return result

    def describe_optimizers(self) -> Any:
        """Each one's class and its parameters' rows, which its own state knows only by position."""
        arrays = self.arrays.copy() if self.wholes else self.arrays
        for row, whole in self.wholes.items():
            arrays[row] = whole
        start, end, others = 0, len(self.names), []
        for own in (*self.optimizer_rows, range(end, end)):
            others.append((start, list(map(id, arrays[start : own.start]))))
            start = own.stop
        optimizers = [
            (path, type(optimizer), parameter_ids(optimizer))
            for path, optimizer in self.optimizers.items()
        ]
        return self.remembered(_optimizers_node, optimizers, others)

    def is_tied(self, index: int) -> bool:
        """Whether a tensor with gaps overlaps another. Only for the last steps."""
        if self._tied is None:
            self._tied = overlapping(self.layouts, self.addresses)
        return index in self._tied

    def items(self, values: Any, path: str, depth: int) -> list[Any]:
        prefix = prefix_of(path, depth)
        return [
            _handlers[type(value)](self, value, f"{prefix}{index}", depth + 1)
            for index, value in enumerate(values)
        ]

    def mapping(self, values: Mapping[Any, Any], path: str, depth: int) -> Any:
        """A JSON object if the keys allow it, or else pairs."""
        prefix = prefix_of(path, depth)
        is_many = len(values) >= MANY and depth + 1 < MAX_DEPTH and self.scalars is None
        training = backends.training_in_use() if is_many else None
        if training and (node := training.encode_many(self, values, prefix)):
            return node
        depth += 1
        if set(map(type, values)) <= _ONLY_TEXT:
            keys = "".join(values)
            if "$" not in keys and fits_json(keys):
                return {
                    key: _handlers[type(value)](self, value, prefix + key, depth)
                    for key, value in values.items()
                }
        pairs, key_path = [], f"a key of {path or 'the object'}"
        for key, value in values.items():
            name = self.without_rows(Encoder.encode, key, key_path, depth)
            if type(key) is not int and not _stays_hashable(key):
                raise unstorable(path, "one of its keys is a tensor or an object. Use names")
            pairs.append([name, self.encode(value, f"{prefix}{key}", depth)])
        return {"$dict": pairs}


_ONLY_TEXT = {str}


def dry_run_of(state: Mapping[str, Any]) -> Encoder:
    dry_run = Encoder(dry_run=True)
    dry_run.encode_all(dict(state))
    return dry_run


def _stays_hashable(key: Any) -> bool:
    """A tensor is hashed by its identity, and an object would come back as its state."""
    kind = type(key)
    if kind in classes.ATOMS:
        return True
    if backends.of_array(key) or backends.stateful(key) or configs.is_config(kind):
        return False
    if classes.is_record(kind):
        return all(map(_stays_hashable, classes.fields_of(key).values()))
    return kind not in (tuple, frozenset) or all(map(_stays_hashable, key))


def prefix_of(path: str, depth: int) -> str:
    if depth >= MAX_DEPTH:
        raise unstorable(
            f"{path[:200]}...", f"it nests deeper than {MAX_DEPTH} levels. Does it hold itself?"
        )
    return path + "/" if path else ""


def parameter_ids(optimizer: Any) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _optimizers_node(optimizers: list[Any], others: list[tuple[int, list[int]]]) -> Rendered:
    rows = {which: row for start, ids in others for row, which in enumerate(ids, start)}
    return Rendered(
        [
            {
                "path": path.encode(errors="surrogatepass").hex(),
                "class": f"{kind.__module__}.{kind.__qualname__}",
                "parameters": [rows.get(which) for group in groups for which in group],
            }
            for path, kind, groups in optimizers
        ]
    )


def _float(value: float) -> Any:
    return value if math.isfinite(value) else {"$float": struct.pack(">d", value).hex()}


def _ordered_dict(encoder: Encoder, value: OrderedDict[Any, Any], path: str, depth: int) -> Any:
    node = {"$ordered": encoder.mapping(value, path, depth)}
    return node | versions_node(encoder, value, path, depth)


def versions_node(encoder: Encoder, value: Any, path: str, depth: int) -> dict[str, Any]:
    """PyTorch hangs its modules' versions on a state_dict. Nearly all are 1, so go by name."""
    node: dict[str, Any] = {}
    versions = getattr(value, "_metadata", None)
    if isinstance(versions, dict):
        usual = {"version": 1}
        changed = {name: entry for name, entry in versions.items() if entry != usual}
        names = [name for name in versions if name not in changed] if changed else list(versions)
        if set(map(type, names)) <= _ONLY_TEXT and fits_json("".join(names)):
            node["version_1"] = names
        else:
            changed = versions
        node["metadata"] = encoder.mapping(changed, path, depth)
    return node


def _default_dict(encoder: Encoder, value: defaultdict[Any, Any], path: str, depth: int) -> Any:
    factory = getattr(value.default_factory, "__name__", "")
    if FACTORIES.get(factory) is not value.default_factory:
        raise unstorable(path, "this defaultdict's factory is code. Use a dict, or a built-in type")
    return {"$defaultdict": encoder.mapping(value, path, depth), "factory": factory}


def _set(tag: str) -> Handler:
    def encode(encoder: Encoder, value: Any, path: str, depth: int) -> Any:
        items = encoder.without_rows(Encoder.items, value, path, depth)
        if not (set(map(type, value)) <= classes.ATOMS or all(map(_stays_hashable, value))):
            raise unstorable(path, "it is a set of tensors or objects. Use a list or a dict")
        return {tag: items}

    return encode


def _bytes(encoder: Encoder, value: bytes | bytearray, path: str, depth: int) -> Any:
    tag = f"${type(value).__name__}"
    if len(value) < _ROW_BYTES or not (encoder.has_rows or encoder.dry_run):
        return {tag: value.hex()}
    # A bytearray is copied, since it could be resized under the library.
    return None if encoder.dry_run else {f"{tag}_row": encoder.add_bytes(path, bytes(value))}


def _member(encoder: Encoder, value: Enum, path: str, depth: int) -> Any:
    node = classes.describe_member(value)
    if node is None:
        raise unstorable(path, f"it is no member that {type(value).__name__} lists. Use its value")
    return {"$enum": classes.remember(type(value))} | node


def _standard_value(encoder: Encoder, value: Any, path: str, depth: int) -> Any:
    try:
        terms = standard.KINDS[type(value)][0](value)
    except ValueError as error:
        raise unstorable(path, str(error)) from None
    prefix_of(path, depth)
    return {"$python": [type(value).__name__, *(encoder.encode(t, path, depth + 1) for t in terms)]}


def _stateless(encoder: Encoder, value: Any, path: str, depth: int) -> Any:
    kind: type = type(value)
    if classes.is_record(kind):
        fields = encoder.mapping(classes.fields_of(value), path, depth)
        return {"$fields": fields, "class": classes.remember(kind)}
    cause = "stillframe stores no code. Turn it into tensors, numbers, strings, lists and dicts, or"
    if configs.is_config(kind):
        if not (hidden := configs.hidden_state(value)):
            return encoder.encode(configs.plain(value), path, depth)
        cause = f"its attribute {hidden} is not among its items. Store them apart, or"
    remedy = f"{cause} give it state_dict() and load_state_dict()"
    if isinstance(value, tzinfo):
        remedy = "stillframe stores no code. Use datetime.timezone or zoneinfo.ZoneInfo"
    raise unstorable(path, f"it is a {kind.__module__}.{kind.__qualname__}, and {remedy}")


def encode_object(encoder: Encoder, value: Any, path: str, depth: int) -> Any:
    stateful = backends.stateful(value)
    if not stateful:
        return _stateless(encoder, value, path, depth)
    prefix_of(path, depth)
    if encoder.dry_run:
        encoder.objects[path] = value
        return None
    return encoder.encode(stateful.get(), path, depth + 1)


class _Handlers(dict[type, Handler]):
    """By exact type: a subclass of dict or int would not come back as itself."""

    def __missing__(self, kind: type) -> Handler:
        found = (module.handler_for(kind) for module in backends.in_use())
        handler: Handler = next(
            filter(None, found), _member if issubclass(kind, Enum) else encode_object
        )
        self[kind] = handler
        return handler


_handlers = _Handlers(
    {
        type(None): lambda e, v, p, d: v,
        Rendered: lambda e, v, p, d: v,
        bool: lambda e, v, p, d: v,
        int: lambda e, v, p, d: v if -(2**63) <= v < 2**63 else {"$int": hex(v)},
        float: lambda e, v, p, d: _float(v),
        complex: lambda e, v, p, d: {"$complex": [_float(v.real), _float(v.imag)]},
        str: lambda e, v, p, d: (
            v if fits_json(v) else {"$str": v.encode(errors="surrogatepass").hex()}
        ),
        bytes: _bytes,
        bytearray: _bytes,
        range: lambda e, v, p, d: {"$range": e.items((v.start, v.stop, v.step), p, d)},
        list: Encoder.items,
        tuple: lambda e, v, p, d: {"$tuple": e.items(v, p, d)},
        set: _set("$set"),
        frozenset: _set("$frozenset"),
        deque: lambda e, v, p, d: {"$deque": e.items(v, p, d), "maxlen": v.maxlen},
        dict: Encoder.mapping,
        OrderedDict: _ordered_dict,
        Counter: lambda e, v, p, d: {"$counter": e.mapping(v, p, d)},
        defaultdict: _default_dict,
        **dict.fromkeys(standard.KINDS, _standard_value),
    }
)
