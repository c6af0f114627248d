"""The library's tree of connections between ranks, in which a thread of its own runs the rounds."""

import ctypes
import os
from typing import Any

from stillframe._binding import native
from stillframe._binding.errors import RanksError
from stillframe._binding.native import lib


def _check(status: int) -> int:
    """It logs nothing, since rounds run inside other calls of the library."""
    if status not in (native.OK, native.PENDING):
        raise RanksError(native.text(lib.sf_error_message()))
    return status


class Tree:
    """`where` is an IP address, or names of interfaces. The children are to be told `address`."""

    def __init__(self, rank: int, ranks: int, where: str) -> None:
        self._pointer, place = ctypes.c_void_p(), native.TreePlace()
        _check(lib.sf_tree_open(rank, ranks, os.fsencode(where), place, self._pointer))
        self.parent: int = place.parent
        self.address: str = place.address.decode()

    def connect(self, parent_address: bytes, secret: str) -> None:
        _check(lib.sf_tree_connect(self._pointer, parent_address, secret.encode()))

    def start(self, values: Any, count: int) -> None:
        _check(lib.sf_tree_start(self._pointer, values, count))

    def has_ended(self, values: Any = None) -> bool:
        """Waits a moment for the latest round. If it has ended, `values` takes its result."""
        return _check(lib.sf_tree_wait(self._pointer, values, native.WAIT_SLICE_MS)) == native.OK

    def close(self) -> None:
        pointer, self._pointer.value = self._pointer.value, None
        lib.sf_tree_close(pointer)
