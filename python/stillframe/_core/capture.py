"""Describes a state to the library, and keeps its memory alive for as long as that needs it."""

import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress, repeat
from typing import Any

from stillframe._arrays import backends
from stillframe._binding import native
from stillframe._binding.table import Table
from stillframe._tree.encode import Encoder, Memo, dry_run_of
from stillframe._tree.json_text import Rendered, to_json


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


def _rendered(encoder: Encoder, name: str, random: Any) -> Rendered:
    """Most programs leave most generators alone, and their states are long."""
    text: Rendered = encoder.recall(name, random) or Rendered(random)
    encoder.note(name, random, text)
    return text


def _places(storages: list[Any]) -> tuple[list[int], list[int]]:
    kind = type(storages[0])
    return list(map(kind.data_ptr, storages)), list(map(kind.nbytes, storages))


class Capture:
    def __init__(self) -> None:
        self._table = Table([], [])
        self._memo: Memo = {}
        self._excused: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._held: list[Any] = []  # the stable storages, from a snapshot until its fence
        self._watched: list[weakref.ref[Any]] = []  # the same, at all times
        self._places: tuple[list[int], list[int]] = ([], [])
        self._rows: Any = None  # which were stable then, and the addresses of all
        self._current = False  # whether all that is of the library's latest snapshot
        self._dead: list[weakref.ref[Any]] = []  # those of the watched that have died
        self._released: Any = None  # what the allocator had given back when all were in place

    def excuse_non_finite(self, state: Mapping[str, Any]) -> None:
        """Parameters that are non-finite now, and no others, never mark a snapshot as diverged."""
        encoder = dry_run_of(state)
        self._excused.clear()
        if encoder.parameters:
            found = backends.training().non_finite(encoder.parameters)
            self._excused.update({id(parameter): parameter for parameter in found})

    def excuse(self, tensors: list[Any]) -> None:
        """These, and no others, lose the flag TRAINED."""
        self._excused = weakref.WeakValueDictionary({id(tensor): tensor for tensor in tensors})

    @property
    def excuses_any(self) -> bool:
        return bool(self._excused)

    def streams(self) -> native.Streams:
        devices = self._table.devices
        handles = backends.training().streams(devices) if devices else []
        return native.Streams((ctypes.c_void_p * len(handles))(*handles), len(handles))

    def describe(
        self,
        encoder: Encoder,
        state: Any,
        random: Any,
        extra: bytes | None,
        records: Callable[[Encoder], dict[str, Any]] = lambda _: {},
    ) -> native.State:
        """The result is valid while the encoder lives, and until the next call."""
        encoder.earlier_memo, self._memo = self._memo, encoder.memo
        encoder.excused, encoder.has_rows = frozenset(self._excused), True
        random = random and {name: _rendered(encoder, name, part) for name, part in random.items()}
        document = {"stillframe": 1, "state": encoder.encode(state, "", 0), "random": random}
        document |= records(encoder)
        encoder.finish()
        if encoder.optimizers:
            document["optimizers"] = encoder.describe_optimizers()
        table = self._table
        if not table.describes(encoder.names, encoder.layouts):
            table = self._table = Table(encoder.names, encoder.layouts)
        tensors = table.point_at(encoder.addresses)
        return native.State(
            tensors, len(encoder.names), to_json(document).encode(), extra, self.streams()
        )

    def hold(self, encoder: Encoder, was_readable: bool, surely_taken: bool) -> None:
        """Takes what is_readable() said before the walk."""
        self._current, stable = surely_taken, self._table.stable
        rows = stable, encoder.addresses
        # Should another storage have taken one's address, the fence finds that one out of place.
        if was_readable and rows == self._rows:
            self._held = [watched() for watched in self._watched]
            if not self._dead:
                return
        self._held = [tensor.untyped_storage() for tensor in compress(encoder.arrays, stable)]
        self._rows, self._dead = rows, []
        self._watched = list(map(weakref.ref, self._held, repeat(self._dead.append)))
        if self._held:
            self._places = _places(self._held)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def let_go(self) -> None:
        self._held = []

    def forget(self) -> None:
        self._held, self._current = [], False

    def is_readable(self) -> bool:
        """Whether a kernel can read the last snapshot's stable memory, whatever lies there now.

        The GPU idles until this returns, so it asks the allocator before it asks each storage.
        """
        devices = self._table.devices
        released = backends.training().released_bytes(devices) if devices else None
        is_mapped = released is not None and released == self._released and not self._dead
        self._current = self._current if is_mapped and self._watched else self.is_in_place()
        self._released = released
        return self._current

    def is_in_place(self) -> bool:
        """Whether the last snapshot's stable storages are all still allocated where they were."""
        if not self._current or not self._watched:
            return False
        storages = self._held or [watched() for watched in self._watched]
        try:
            self._current = _places(storages) == self._places
        except (AttributeError, TypeError):  # one has died, and is None
            self._current = False
        return self._current
