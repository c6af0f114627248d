"""Values of the program's own classes: enums, and records such as named tuples and dataclasses.

A snapshot gives only a class's name and the fields. The class is found among those that exist, and
a value is made as copy.copy() makes one, but without a call to any method of the class.
"""

import argparse
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

ATOMS = {type(None), bool, int, float, complex, str, bytes}
MAX_FLAG_BITS = 1024
_NAMESPACES = (argparse.Namespace, SimpleNamespace)

# By name, the classes that a state held last. A function makes its local classes at each call.
_held: dict[str, type] = {}


def by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """A cache, with types that a checker accepts for a class."""
    return functools.cache(function)


class NotBuiltError(Exception):
    """Takes a cause that goes on from "a CLASS, which", and a remedy."""


def name_of(kind: type) -> str:
    # multiprocessing runs the script again in its children, under this other name.
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}.{kind.__qualname__}"


def remember(kind: type) -> str:
    name = name_of(kind)
    _held[name] = kind
    return name


def _in_modules(name: str) -> Any:
    """Through dicts only, since getattr() may import."""
    words = name.split(".", 32)
    for cut in range(len(words) - 1, 0, -1):
        found = sys.modules.get(".".join(words[:cut]))
        for word in words[cut:]:
            found = _names_in(found).get(word)
        if issubclass(type(found), type):
            return found
    return None


def _names_in(scope: Any) -> Any:
    if issubclass(type(scope), type):
        return vars(scope)
    return object.__getattribute__(scope, "__dict__") if issubclass(type(scope), ModuleType) else {}


def _all_classes() -> Iterator[type]:
    """Of two with one base, the newer comes later."""
    kinds: list[type] = [object]
    for kind in kinds:
        subclasses: list[type] = type.__subclasses__(kind)
        kinds += [below for below in subclasses if below.__base__ is kind]
        if type(getattr(kind, "__module__", None)) is str:
            yield kind


class Finder:
    """Finds classes by name for one snapshot. It imports nothing."""

    @functools.cached_property
    def _all(self) -> dict[str, type]:
        return {name_of(kind): kind for kind in _all_classes()}

    def find(self, name: str) -> type:
        found = _held.get(name) or _in_modules(name) or self._all.get(name)
        if not found:
            raise NotBuiltError("is not imported", "Import it before loading")
        return found


# ---- Enums ----


def describe_member(member: Any) -> dict[str, Any] | None:
    """By name, which outlasts a change of the numbers. None if only the class could make it."""
    members = type(member)._member_map_
    if members.get(member._name_) is member:
        return {"name": member._name_}
    if not isinstance(member, enum.Flag) or member._value_.bit_length() > MAX_FLAG_BITS:
        return None
    names, rest = [], member._value_
    for name, flag in members.items():
        if flag._value_ and rest & flag._value_ == flag._value_:
            names.append(name)
            rest &= ~flag._value_
    return {"names": names, "rest": hex(rest)}


def find_member(kind: Any, node: dict[str, Any], names: list[str]) -> Any:
    if not issubclass(kind, enum.Enum if "name" in node else enum.Flag):
        raise NotBuiltError("is another kind of class here", "Define it as it was")
    members = kind._member_map_
    if lacking := [name for name in names if name not in members]:
        raise NotBuiltError(f"has no member {lacking[0]:.100} here", "Define it as it was")
    if "name" in node:
        return members[node["name"]]
    value = int(node["rest"], 16)
    if value.bit_length() > MAX_FLAG_BITS:
        raise ValueError("a flag has too many bits")
    for name in names:
        value |= members[name]._value_
    # The standard library's way to combine flags, and not one that the class puts in its place.
    base: Any = enum.IntFlag if issubclass(kind, int) else enum.Flag
    try:
        known = kind._value2member_map_.get(value)
        return base._missing_.__func__(kind, value) if known is None else known
    except ValueError:
        raise NotBuiltError("has other flags here", "Define it as it was") from None


# ---- Records ----


@by_class
def is_record(kind: type) -> bool:
    if issubclass(kind, enum.Enum) or hasattr(kind, "__del__") or hasattr(kind, "load_state_dict"):
        return False
    if kind.__module__.partition(".")[0] == "stillframe":
        return False  # a snapshot must not forge the placeholders of its own tensors
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields") and hasattr(kind, "_field_defaults")
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, _NAMESPACES)):
        return False
    try:
        _blank(kind)
    except TypeError:  # a base such as dict or Exception has contents that are no fields
        return False
    return True


def is_mutable_record(kind: type) -> bool:
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return is_record(kind) and not issubclass(kind, tuple) and not frozen


def _blank(kind: type) -> Any:
    base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
    return base.__new__(kind)


@by_class
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(kind.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType and name != "__dict__"
    }


@by_class
def declared(kind: Any) -> dict[str, Any]:
    """Each field's default, or MISSING. A factory is code, and so counts as none."""
    if hasattr(kind, "_field_defaults"):
        return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in kind._fields}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    # A descriptor keeps its value under another name, and one that is not in __init__ may be unset.
    return {
        field.name: field.default
        for field in fields
        if field.name in _slots(kind) or not hasattr(_static(kind, field.name), "__set__")
        if field.init or field.default is not dataclasses.MISSING
    }


def _static(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def fields_of(record: Any) -> dict[str, Any]:
    """With what __post_init__ or the program has added, since no code will add it again."""
    kind = type(record)
    if issubclass(kind, tuple):
        fields = dict(zip(declared(kind), tuple.__iter__(record), strict=True))
    else:
        fields = {n: v for n, v in declared(kind).items() if v is not dataclasses.MISSING}
    for name, slot in _slots(kind).items():
        try:
            fields[name] = slot.__get__(record)
        except AttributeError:
            continue
    if kind.__dictoffset__:
        fields |= object.__getattribute__(record, "__dict__")
        fields.pop("__orig_class__", None)  # which Generic notes
    return fields


def has_room_for(kind: type, fields: Mapping[str, Any]) -> bool:
    return bool(kind.__dictoffset__) or fields.keys() <= {*_slots(kind), *declared(kind)}


def set_fields(record: Any, fields: Mapping[str, Any]) -> None:
    """Any other attribute goes."""
    slots = _slots(type(record))
    for name in (fields_of(record).keys() - fields.keys()) & slots.keys():
        slots[name].__delete__(record)
    for name in slots.keys() & fields.keys():
        slots[name].__set__(record, fields[name])
    if type(record).__dictoffset__:
        own = object.__getattribute__(record, "__dict__")
        own.clear()
        own.update({name: value for name, value in fields.items() if name not in slots})


def make(kind: type, fields: Mapping[str, Any]) -> Any:
    if not is_record(kind):
        raise NotBuiltError("is another kind of class here", "Define it as it was")
    fields = declared(kind) | dict(fields)
    if lacking := [name for name, value in fields.items() if value is dataclasses.MISSING]:
        raise NotBuiltError(f"has a new field here, {lacking[0]}", "Give that a plain default")
    if not has_room_for(kind, fields):
        raise NotBuiltError("has fewer fields here", "Define it as it was")
    if issubclass(kind, tuple):
        record: Any = tuple.__new__(kind, [fields.pop(name) for name in declared(kind)])
    else:
        record = _blank(kind)
    set_fields(record, fields)
    return record
