"""Describes a state to the library, and keeps its memory alive for as long as that needs it."""

import ctypes
import gc
import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _frameworks, _native
from ._encode import Encoder
from ._errors import unstorable
from ._table import Table

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes thousands of short-lived objects, which could set off a full collection."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def encode_extra(extra: Any) -> bytes:
    encoder = Encoder()
    tree = encoder.encode_all(extra, "extra")
    if encoder.names:
        raise unstorable(
            encoder.names[0], "extra holds plain values. Use .item(), or put it in the state"
        )
    return _to_json(tree).encode()


def _places(storages: list[Any]) -> tuple[list[int], list[int]]:
    return [storage.data_ptr() for storage in storages], [storage.nbytes() for storage in storages]


class Capture:
    def __init__(self) -> None:
        self._table = Table()
        self._held: list[Any] = []  # the stable storages, from a snapshot until its fence
        self._watched: list[weakref.ref[Any]] = []  # the same, afterwards
        self._places = _places([])

    def streams(self) -> _native.Streams:
        devices = self._table.devices
        handles = _frameworks.named("torch").streams(devices) if devices else []
        return _native.Streams((ctypes.c_void_p * len(handles))(*handles), len(handles))

    def describe(
        self, encoder: Encoder, state: Any, random: Any, extra: bytes | None
    ) -> _native.State:
        """The result is valid while the encoder lives, and until the next call."""
        document = {"stillframe": 1, "state": encoder.encode_all(state), "random": random}
        tensors = self._table.update(encoder.names, encoder.layouts, encoder.addresses)
        return _native.State(
            tensors, len(encoder.names), _to_json(document).encode(), extra, self.streams()
        )

    def hold(self, storages: list[Any]) -> None:
        self._held, self._watched, self._places = storages, [], _places(storages)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def let_go(self) -> None:
        if self._held:
            self._held, self._watched = [], list(map(weakref.ref, self._held))

    def still_in_place(self) -> bool:
        """Whether the last snapshot's stable memory is all still allocated where it was."""
        storages = self._held or [reference() for reference in self._watched]
        if not storages or any(storage is None for storage in storages):
            return False
        return _places(storages) == self._places
