"""JSON in which the parts that seldom change are text already."""

import json
from itertools import chain
from typing import Any

# No other string in a tree has a zero byte; see fits_json().
_GAP = "\0"
_GAP_AS_JSON = json.dumps(_GAP)


class Rendered:
    """Stands in a tree for the value that it was made from."""

    __slots__ = ("text",)

    def __init__(self, value: Any) -> None:
        self.text = to_json(value)


def to_json(tree: Any) -> str:
    texts: list[str] = []

    def leave_gap(part: Rendered) -> str:
        texts.append(part.text)
        return _GAP

    encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=leave_gap)
    between = encoder.encode(tree).split(_GAP_AS_JSON)
    return "".join(chain.from_iterable(zip(between, [*texts, ""], strict=True)))


def fits_json(text: str) -> bool:
    """Strict JSON parsers refuse zero bytes and lone surrogates."""
    return "\0" not in text and (text.isascii() or text.encode(errors="replace").decode() == text)
