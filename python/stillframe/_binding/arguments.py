"""Checks what users pass, and turns it into what the library takes."""

import ctypes
import dataclasses
import json
import math
import operator
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

from stillframe._binding import native
from stillframe._binding.errors import UsageError

Path = str | bytes | os.PathLike[str]
Location = Path | Sequence[Path]

_MIRROR = b"mirror:"
_BUCKET = b"s3://"
_ADDRESS = re.compile(rb"[a-z0-9+]+://")
_MAX_NUMBER = 2**63 - 1
_MAX_META_DEPTH = 100
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0", "none", ""), False
)
# "1.000" is a thousand to many.
_NUMBER = re.compile(
    r"(?![1-9][0-9]{0,2}\.[0-9]{3}$)\+?[0-9][0-9_]{0,30}(\.[0-9]*)?(e\+?[0-9]{1,2})?"
)


def location(given: Location) -> bytes:
    if not isinstance(given, (list, tuple)):
        return _path(given)
    if not given:
        raise UsageError("the location is an empty list. Name a directory")
    members = [_path(member) for member in given]
    return members[0] if len(members) == 1 else _mirror(members)


def _path(given: Any) -> bytes:
    if not isinstance(given, (str, bytes, os.PathLike)):
        raise UsageError(
            f"the location is a {type(given).__name__}, not a path. Name a directory; the order "
            "is save(obj, location) and Checkpointer(location, state)"
        )
    path = os.fsencode(os.path.expanduser(given))
    if b"\0" in path:
        raise UsageError(f"the location {given!r} holds a zero byte. Name a directory")
    if _BUCKET in path.lower() and sys.executable and not hasattr(sys, "frozen"):
        # The library asks botocore for the keys, and that is installed where this is.
        os.putenv("STILLFRAME_PYTHON", sys.executable)
    return path


def _mirror(members: Iterable[bytes]) -> bytes:
    return _MIRROR + b",".join(re.sub(rb"[,\\]", rb"\\\g<0>", member) for member in members)


def canonical(path: bytes) -> bytes:
    """The same for two spellings of one location, and still right after a chdir()."""
    if path.startswith(_MIRROR):
        escaped = re.findall(rb"(?:\\[,\\]|[^,])+", path[len(_MIRROR) :])
        members = (re.sub(rb"\\([,\\])", rb"\1", member) for member in escaped)
        return _mirror(sorted(canonical(os.path.expanduser(member)) for member in members))
    if path.lower().startswith(b"sf://"):
        hosts, slash, run = path[len(b"sf://") :].rstrip(b"/").partition(b"/")
        return b"sf://" + b",".join(sorted(hosts.split(b","))) + slash + run
    if path.lower().startswith(_BUCKET):
        bucket, *names = path[len(_BUCKET) :].split(b"/")
        return _BUCKET + b"/".join([bucket, *(name for name in names if name not in (b"", b"."))])
    if _ADDRESS.match(path):
        return path.rstrip(b"/")
    return os.path.realpath(path) if native.lib.sf_path_answers(path) else os.path.abspath(path)


def _word(given: Any) -> str | None:
    """Text as it comes from a command line, a variable or a configuration file."""
    return given.strip().lower() if isinstance(given, str) else None


def _is_none(given: Any) -> bool:
    return given is None or _word(given) in ("none", "null")


def flag(name: str, given: Any, otherwise: str = "") -> bool:
    word = _word(given)
    if word in _FLAGS:
        return _FLAGS[word]
    if word is None and given in (None, False, True):
        return bool(given)
    raise UsageError(f"{name} is {given!r}. Give True or False{otherwise}")


def _as_number(given: Any) -> Any:
    """An int for 1e3, 600.0 and "600". Anything that is not a whole number stays as it is."""
    word = _word(given)
    exact = Decimal(word) if word and _NUMBER.fullmatch(word) else given
    is_whole = isinstance(exact, (float, Decimal)) and math.isfinite(exact) and exact == int(exact)
    return int(exact) if is_whole else given


def whole_number(name: str, given: Any, least: int, otherwise: str = "") -> int:
    try:
        number = least - 1 if isinstance(given, bool) else operator.index(_as_number(given))
    except TypeError:
        number = least - 1
    if not least <= number <= _MAX_NUMBER:
        raise UsageError(f"{name} is {given!r}. Give a whole number from {least} up{otherwise}")
    return number


def optional_number(name: str, given: Any, least: int, default: int) -> int:
    return default if _is_none(given) else whole_number(name, given, least, ", or None")


def keep(given: Any) -> int:
    if _word(given) == "auto":
        return native.AUTO
    return 0 if _is_none(given) else whole_number("keep", given, 1, ', "auto", or None for all')


def _typed(text: str) -> bytes:
    """For the library's parsers, which would stop at a zero byte."""
    return " ".join(text.replace("\0", "?").split()).encode(errors="replace")


def size(name: str, given: Any, least: int, default: int) -> int:
    number = ctypes.c_uint64()
    if isinstance(given, str) and native.lib.sf_parse_bytes(_typed(given), number):
        given = number.value
    otherwise = ', a size such as "2GB", or None'
    return default if _is_none(given) else whole_number(name, given, least, otherwise)


def _seconds(given: Any) -> float | None:
    if isinstance(given, timedelta):
        return given.total_seconds()
    seconds = ctypes.c_double()
    known = isinstance(given, str) and native.lib.sf_parse_duration(_typed(given), seconds)
    return seconds.value if known else None


def whole_seconds(name: str, given: Any, least: int) -> int:
    is_fraction = isinstance(given, float) and 0 < given < math.inf
    seconds = given if is_fraction else _seconds(given)
    rounded = given if seconds is None else math.ceil(seconds)
    return whole_number(name, rounded, least, ', or a time such as "10m"')


def every(given: Any) -> tuple[int, float]:
    """In steps, and in seconds."""
    seconds = _seconds(given)
    if seconds and seconds > 0:
        return native.AUTO, seconds
    if _word(given) == "auto":
        return native.AUTO, 0
    return whole_number("every", given, 1, ', a time such as "10m" or "00:10:00", or "auto"'), 0


def overhead(given: Any) -> float:
    if _is_none(given):
        return 0
    typed = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-[0-9]{1,2})?) *(%?)", _word(given) or "")
    share = float(typed[1]) / (100 if typed[2] else 1) if typed else given
    if not isinstance(share, float) or not 0 < share < 1:
        raise UsageError(f'overhead is {given!r}. Give a share below 1, such as 0.01 or "1%"')
    return share


def compress(given: Any) -> int:
    if _word(given) == "auto":
        return native.COMPRESS_AUTO
    return native.COMPRESS_ON if flag("compress", given, ', or "auto"') else native.COMPRESS_OFF


def tag(given: Any) -> bytes | None:
    if given is None:
        return None
    if not isinstance(given, str) or "\0" in given:
        raise UsageError(f'the tag is {given!r}. Give a name, such as "best"')
    return given.encode(errors="surrogatepass")


def paths(name: str, given: Any) -> list[str]:
    """One path in the state, or several."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(path, str) for path in listed):
        raise UsageError(f'{name} is {given!r}. Give names in the state, such as ["optim"]')
    return listed


def meta(config: Any) -> bytes | None:
    return None if config is None else json.dumps(readable(config)).encode()


def readable(value: Any, depth: int = 0) -> Any:
    """A config is only ever shown, so what JSON cannot hold is recorded as its text."""
    if depth > _MAX_META_DEPTH:
        raise UsageError(f"meta nests deeper than {_MAX_META_DEPTH} levels. Does it hold itself?")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) <= _MAX_NUMBER:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif type(value).__name__.endswith("Namespace"):
        value = vars(value)
    elif callable(getattr(value, "to_dict", None)) and not isinstance(value, type):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return {_text(key): readable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [readable(item, depth + 1) for item in value]
    return _text(value)


def _text(value: Any) -> str:
    return str(value).encode(errors="backslashreplace").decode().replace("\0", "\\0")
