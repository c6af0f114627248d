"""NumPy's ArrayBackend."""

import ast
import functools
from typing import Any

import numpy as np

from stillframe._arrays.numpy.weights import ChangeDetector, copy_of, may_be_weights  # noqa: F401
from stillframe._binding.errors import Error, unstorable
from stillframe._binding.native import HOST
from stillframe._binding.table import Memory, has_gaps
from stillframe._tree.decode import Stored
from stillframe._tree.encode import Encoder, Handler

NAME = "numpy"
Array: Any = np.ndarray


def _parse_dtype(name: str) -> np.dtype[Any]:
    structured = name.startswith("[")
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(name)) if structured else np.dtype(name)
    if dtype.hasobject or dtype.subdtype:
        raise TypeError("its items are Python objects")
    return dtype


@functools.lru_cache(maxsize=256)
def _name_of(dtype: np.dtype[Any]) -> str | None:
    """The plainest text that parses back to this dtype."""
    for name in (dtype.name, dtype.str, repr(dtype.descr)):
        try:
            if _parse_dtype(name) == dtype and dtype.itemsize > 0:
                return name
        except (TypeError, ValueError):
            continue
    return None


def dtype_name(array: np.ndarray[Any, Any]) -> str:
    return _name_of(array.dtype) or str(array.dtype)


def _checked_name(dtype: np.dtype[Any], path: str) -> str:
    name = _name_of(dtype)
    if not name:
        raise unstorable(path, f"its dtype, {dtype}, is not plain data. Use a list, or numbers")
    return name


def _strides(array: np.ndarray[Any, Any]) -> tuple[int, ...] | None:
    """In items; None if they are negative or fall between items."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return None
    return tuple(stride // array.itemsize for stride in array.strides)


def _encode_array(encoder: Encoder, array: np.ndarray[Any, Any], path: str, depth: int) -> Any:
    if encoder.scalars is not None and not array.ndim:
        return _encode_scalar(encoder, array, path, depth)
    dtype = (_checked_name(array.dtype, path), array.itemsize)
    strides = _strides(array)
    layout = (dtype, array.shape, strides, HOST, 0, None)
    index = encoder.add(path, layout, array.ctypes.data, array)
    if strides is None or has_gaps(array.shape, strides):

        def compact_unless_tied() -> None:
            if strides is None or not encoder.is_tied(index):
                copy = array.copy()
                layout = (dtype, array.shape, None, HOST, 0, None)
                encoder.replace(index, layout, copy.ctypes.data, copy)

        encoder.last_steps.append(compact_unless_tied)
    return {"$array": index}


def _encode_scalar(encoder: Encoder, value: Any, path: str, depth: int) -> Any:
    array = np.asarray(value)
    return {"$scalar": [_checked_name(array.dtype, path), array.tobytes().hex()]}


def decode_value(dtype: str, data: str) -> Any:
    return np.frombuffer(bytearray.fromhex(data), _parse_dtype(dtype), count=1)[0]


def handler_for(kind: type) -> Handler | None:
    if kind in (np.ndarray, np.memmap):
        return _encode_array
    return _encode_scalar if issubclass(kind, np.generic) else None


def generator(value: Any) -> tuple[Any, Any] | None:
    if isinstance(value, np.random.RandomState):
        return lambda: value.get_state(legacy=False), value.set_state
    bits = value.bit_generator if isinstance(value, np.random.Generator) else value
    if isinstance(bits, np.random.BitGenerator):
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def raw_random_state() -> Any:
    return np.random.get_state(legacy=False)


plain_random_state = _as_lists


def set_random_state(state: Any) -> None:
    np.random.set_state(state)


def memory_of(array: np.ndarray[Any, Any]) -> Memory | None:
    strides = _strides(array)
    return None if strides is None else Memory(array.ctypes.data, HOST, strides)


def is_unfillable(array: np.ndarray[Any, Any]) -> bool:
    return False


def is_composite(array: np.ndarray[Any, Any]) -> bool:
    return False


def why_not_writable(array: np.ndarray[Any, Any]) -> str | None:
    return None if array.flags.writeable else "is read-only"


def place(stored: Stored, device: Any) -> int:
    return HOST


def allocate(size_bytes: int, device: int) -> tuple[Any, int]:
    buffer = np.empty(size_bytes, np.uint8)
    return buffer, buffer.ctypes.data


def view(buffer: Any, offset_bytes: int, stored: Stored) -> Any:
    try:
        dtype = _parse_dtype(stored.dtype)
        if dtype.itemsize != stored.item_bytes:
            raise TypeError("its items have another size")
        strides = [stride * dtype.itemsize for stride in stored.strides]
        return np.ndarray(stored.shape, dtype, buffer, offset_bytes, strides)
    except (TypeError, ValueError, SyntaxError) as error:
        raise Error(
            f"cannot load {stored.name}: NumPy cannot make an array of {stored.dtype:.100} "
            f"({error}). Import the package that defines it, or leave it out"
        ) from error


def part_of(array: Any, place: tuple[slice, ...]) -> Any:
    return array[(*place, ...)]


def with_options(array: Any, options: dict[str, Any]) -> Any:
    return array


def copy(live: Any, loaded: Any) -> None:
    np.copyto(live, loaded)


def note_written(arrays: list[Any]) -> None:
    """NumPy keeps no versions."""
