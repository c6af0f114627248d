"""The values that step() and save() take beside the state. A step looks only at a sample."""

from collections import deque
from itertools import islice
from typing import Any

from stillframe._binding.errors import UsageError, unstorable
from stillframe._tree.classes import ATOMS
from stillframe._tree.configs import is_config
from stillframe._tree.encode import Encoder
from stillframe._tree.json_text import Rendered, to_json
from stillframe._tree.matching import contents, with_contents

_COMMIT_BYTES = 4 * 2**20
_ITEMS_SAMPLED, _ITEMS_AT_EACH_END, _DEPTH_SAMPLED = 256, 4, 4
_LETTERS_SAMPLED = 4096
_FEW_OBJECTS = 16


def encode_extra(extra: Any, *, only_checks: bool = False) -> Rendered | None:
    """With `only_checks` it reads no tensor, which would wait for the GPU."""
    if type(extra) is dict and not extra:
        return None
    encoder = Encoder()
    encoder.scalars = []
    tree = encoder.encode_all(extra, "extra")
    if encoder.names:
        raise unstorable(
            encoder.names[0],
            "extra holds plain values and 0-d tensors. Use .item(), or put it in the state",
        )
    for tensor, node in () if only_checks else encoder.scalars:
        node["$item"] = encoder.encode(tensor.item(), "extra", 0)
    return Rendered(tree)


def place_extra(extra: Rendered | None, rank: int) -> tuple[bytes | None, dict[str, Any]]:
    """What goes into the commit, and what beside the state.

    A history may outgrow the commit at any step, and refusing it then would lose the job's work.
    """
    if not extra:
        return None, {}
    if len(text := extra.text.encode()) <= _COMMIT_BYTES:
        return text, {}
    return to_json({"$in_manifest": rank}).encode(), {"extra": extra}


def check_plain(value: Any) -> None:
    """Raises unless any program can load it, whatever classes it has imported."""
    encoded = encode_extra(value, only_checks=True)
    if encoded and any(f'{{"{tag}":' in encoded.text for tag in ("$enum", "$fields", "$python")):
        raise unstorable("", "it is not made of plain values")


class Sample:
    """A value in which each long container has only its ends, where new items come."""

    def __init__(self, value: Any) -> None:
        self.left_out = 0  # items and letters
        self._objects = 0  # such as tensors, each of which takes a while to copy
        self.value = self._of(value, _ITEMS_SAMPLED, 0)
        self.is_large = self.left_out > 0 or self._objects > _FEW_OBJECTS

    def _of(self, value: Any, most: int, depth: int) -> Any:
        kind = type(value)
        if kind in (str, bytes):
            self.left_out += max(len(value) - _LETTERS_SAMPLED, 0)
            return value[:_LETTERS_SAMPLED]
        if kind in ATOMS or depth == _DEPTH_SAMPLED:
            return value
        if not is_config(kind) and (fields := contents(value)):
            return with_contents(value, self._of_each(fields.items(), most, depth))
        is_dict = kind.__module__ in ("builtins", "collections") and issubclass(kind, dict)
        if not (is_dict or kind in (list, tuple, deque, set)):
            self._objects += 1
            return value
        items, size = value.items() if is_dict else value, _ITEMS_AT_EACH_END
        if len(items) > max(most, 2 * size):
            self.left_out += len(items) - 2 * size
            last = islice(items, size, None) if kind is set else reversed(items)
            items = [*islice(items, size), *islice(last, size)]
        if kind is set:
            return set(items)
        if not is_dict:
            return [self._of(item, most // len(items), depth + 1) for item in items]
        sample = self._of_each(items, most, depth)
        factory = getattr(value, "default_factory", None)
        return kind(factory, sample) if factory else sample

    def _of_each(self, items: Any, most: int, depth: int) -> dict[Any, Any]:
        return {key: self._of(item, most // len(items), depth + 1) for key, item in items}


class ExtraCheck:
    """Checks a sample, and all of an `extra` that has doubled. A snapshot checks the rest."""

    def __init__(self) -> None:
        self._left_out = 0  # of the last one that was checked in full

    def __call__(self, extra: Any) -> None:
        sample = Sample(extra)
        # The sample's error would name the wrong position.
        if sample.left_out > 2 * self._left_out or not _is_storable(sample.value):
            encode_extra(extra, only_checks=True)
            self._left_out = sample.left_out


def _is_storable(value: Any) -> bool:
    try:
        encode_extra(value, only_checks=True)
    except UsageError:
        return False
    return True
