"""Tells whether the script defines a function as it did before, without calling the function."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_SCALARS = (type(None), bool, int, float, str)
_MAX_DEPTH = 5
_MAX_ITEMS = 64


def fingerprint(value: Any) -> int:
    """Of a function's code, and the numbers and texts that it can reach."""
    return zlib.crc32(ascii(_facts(value, [], 0)).encode())


def _facts(value: Any, words: list[str], depth: int) -> Any:
    """`words` are the names and texts in the code, by which it may look things up."""
    if isinstance(value, _SCALARS):
        return value
    if depth > _MAX_DEPTH or isinstance(value, (type, ModuleType)):
        return None
    if isinstance(value, (list, tuple)):
        return [_facts(item, words, depth + 1) for item in value[:_MAX_ITEMS]]
    if isinstance(value, partial):
        return _of_function(value.func, [*value.args, *value.keywords.values()], depth)
    if isinstance(value, MethodType):
        return _of_function(value.__func__, [value.__self__], depth)
    if isinstance(value, FunctionType):
        return _of_function(value, [], depth)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _facts(value.co_consts, [], depth)
    held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [(word, _facts(held[word], words, depth + 1)) for word in words if word in held]


def _of_function(function: Any, given: list[Any], depth: int) -> Any:
    if not isinstance(function, FunctionType):
        return _facts([function, *given], [], depth)
    code = function.__code__
    words = [*code.co_names, *(text for text in code.co_consts if isinstance(text, str))]
    reached = [*given, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            reached.append(cell.cell_contents)
    reached += map(function.__globals__.get, code.co_names)
    return _facts(code, [], depth), [_facts(each, words, depth + 1) for each in reached]
