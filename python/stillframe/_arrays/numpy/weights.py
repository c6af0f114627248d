"""Tells, at little cost, whether NumPy arrays have changed since a step."""

from typing import Any

_ARRAYS_SAMPLED = 16
_WHOLE_BYTES = 2**20
_ITEMS_SAMPLED = 1024  # of a larger array


def may_be_weights(array: Any, few_bytes: int) -> bool:
    return bool(array.dtype.kind not in "biuSU" and array.nbytes > few_bytes)


def copy_of(array: Any) -> Any:
    return array.copy()


def _sample(array: Any) -> Any:
    stride = array.size // _ITEMS_SAMPLED
    part = array if array.nbytes <= _WHOLE_BYTES else array.flat[:: stride | 1]
    return array.dtype, array.shape, part.tobytes(), array.flat[array.size - 1 :].tobytes()


def _samples(arrays: list[Any]) -> Any:
    return len(arrays), list(map(_sample, arrays[:: len(arrays) // (_ARRAYS_SAMPLED + 1) + 1]))


class ChangeDetector:
    def __init__(self, arrays: list[Any]) -> None:
        self._samples = _samples(arrays)

    def finds_unchanged(self, arrays: list[Any]) -> bool:
        return bool(_samples(arrays) == self._samples)
