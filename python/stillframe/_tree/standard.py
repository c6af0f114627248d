"""The standard library's paths, dates and numbers, each as a name and a list of plain values."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from stillframe._tree.classes import NotBuiltError

_MAX_FRACTION_BITS = 2**16  # since reducing one takes quadratic time


def _clock(value: Any) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]


def _from_clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _zone_key(zone: ZoneInfo) -> list[Any]:
    if zone.key is None:
        raise ValueError("its time zone was read from a file. Use ZoneInfo(name)")
    return [zone.key]


def _zone(key: str) -> ZoneInfo:
    # ZoneInfo imports the folders of a key from the tzdata package, and a dot would lead further.
    if "." in key or len(key) > 100:
        raise ValueError("that is no time zone")
    try:
        return ZoneInfo(key)
    except ZoneInfoNotFoundError:
        raise NotBuiltError("this machine lacks", "Run: pip install tzdata") from None


def _ratio(*terms: int) -> list[int]:
    if max(term.bit_length() for term in terms) > _MAX_FRACTION_BITS:
        raise ValueError(f"a Fraction's terms may have {_MAX_FRACTION_BITS} bits. Use a float")
    return list(terms)


def _text(value: Any) -> list[Any]:
    return [str(value)]


# For each class: what takes a value apart, and what puts it together.
KINDS: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    PosixPath: (_text, PosixPath),
    PurePosixPath: (_text, PurePosixPath),
    PureWindowsPath: (_text, PureWindowsPath),
    datetime: (_clock, _from_clock(datetime)),
    time: (_clock, _from_clock(time)),
    date: (_text, date.fromisoformat),
    timedelta: (lambda value: [value.days, value.seconds, value.microseconds], timedelta),
    timezone: (lambda value: list(value.__getinitargs__()), timezone),
    ZoneInfo: (_zone_key, _zone),
    Decimal: (_text, lambda text: Decimal(str.strip(text))),
    Fraction: (lambda value: _ratio(*value.as_integer_ratio()), lambda *t: Fraction(*_ratio(*t))),
    UUID: (_text, UUID),
}
BUILDERS = {kind.__name__: build for kind, (_, build) in KINDS.items()}
