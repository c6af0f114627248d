"""Reads stillframe.h into ctypes, so that the two cannot disagree. It knows only that file's C."""

import ctypes
import re
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]

_TEXT = (PACKAGE / "stillframe.h").read_text()
_CODE = " ".join(re.sub(r"/\*.*?\*/|#define(\\\n|[^\n])*", " ", _TEXT, flags=re.DOTALL).split())
_NUMBERS = ("bool", "char", "double", "int", "size_t", "int32_t", "int64_t", "uint32_t", "uint64_t")

CONSTANTS = {name: int(value) for name, value in re.findall(r"SF_(\w+) = (-?\d+)", _CODE)}
_OPAQUE = ("void", *re.findall(r"typedef struct (sf_\w+) \1;", _CODE))
# By their names in C. None stands for a type that is only pointed to.
TYPES: dict[str, Any] = dict.fromkeys(_OPAQUE)
TYPES |= {n: getattr(ctypes, f"c_{n}", None) or getattr(ctypes, f"c_{n[:-2]}") for n in _NUMBERS}
TYPES |= dict.fromkeys(re.findall(r"enum (sf_\w+) {", _CODE), ctypes.c_int)


def _declared(text: str) -> list[tuple[str, Any]]:
    """The names and types of a declaration such as `const char *meta, *extra`."""
    if pointer := re.fullmatch(r"(.*?)\(\*(\w+)\)\((.*)\)", text):
        return [(pointer[2], ctypes.CFUNCTYPE(*_signature(pointer[1], pointer[3])))]
    base, _, declarators = re.sub(r"\b(const|struct|enum) ", "", text.strip()).partition(" ")
    found = []
    for declarator in declarators.split(","):
        kind, stars = TYPES[base], declarator.count("*")
        if stars and base in ("char", *_OPAQUE):
            kind, stars = ctypes.c_char_p if "const char" in text else ctypes.c_void_p, stars - 1
        name, _, length = declarator.strip(" *]").partition("[")
        for _ in range(stars):
            kind = ctypes.POINTER(kind)
        found.append((name, kind * int(length) if length else kind))
    return found


def _signature(result: str, parameters: str) -> list[Any]:
    listed = [] if parameters == "void" else re.split(r", (?![^()]*\))", parameters)
    return [_declared(text)[0][1] for text in (result, *listed)]


for _name, _body in re.findall(r"struct (sf_\w+) {(.*?); };", _CODE):
    _fields = [field for text in _body.split(";") for field in _declared(text)]
    TYPES[_name] = type(_name, (ctypes.Structure,), {"_fields_": _fields})
for _text in re.findall(r"typedef ([^;{]*\));", _CODE):
    TYPES.update(_declared(_text))

lib = ctypes.CDLL(str(PACKAGE / "libstillframe.so"))
for _result, _name, _parameters in re.findall(r"SF_API ([^(]*?)(\w+)\((.*?)\);", _CODE):
    _function = getattr(lib, _name)
    _function.restype, *_function.argtypes = _signature(_result, _parameters)
