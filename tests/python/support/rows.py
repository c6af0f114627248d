"""What a walk hands to the library, read back from the array of sf_tensor."""

import ctypes
import json
from types import SimpleNamespace

from stillframe._binding import native
from stillframe._core.capture import Capture
from stillframe._tree.encode import Encoder


def row_of(tensor):
    def numbers(pointer):
        return tuple(pointer[: tensor.dimensions]) if pointer else None

    lists = ("shape", "strides", "global_shape", "global_offset")
    others = ("dtype", "data", "item_bytes", "device", "flags")
    return SimpleNamespace(
        name=tensor.name.decode(),
        **{name: numbers(getattr(tensor, name)) for name in lists},
        **{name: getattr(tensor, name) for name in others},
    )


def walk(state, capture=None, **options):
    """The rows in order and by name, the document, and the encoder that keeps them valid."""
    capture, encoder = capture or Capture(), Encoder(**({"trained": True} | options))
    described = capture.describe(encoder, dict(state), None, None)
    tensors = ctypes.cast(described.tensors, ctypes.POINTER(native.Tensor))
    rows = [row_of(tensors[index]) for index in range(described.tensor_count)]
    return SimpleNamespace(
        rows=rows,
        named={row.name: row for row in rows},
        document=json.loads(described.values),
        encoder=encoder,
    )
