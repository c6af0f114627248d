"""Finds the stored shards that cover a box of a tensor, however many ranks saved them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stillframe._binding.errors import MismatchError
from stillframe._binding.table import span
from stillframe._tree.decode import Stored


class Overlap(NamedTuple):
    stored: Stored  # cut down to the overlap
    place: tuple[slice, ...]  # within the box that was asked for


def _overlap(piece: Stored, offset: Sequence[int], shape: Sequence[int]) -> Overlap | None:
    theirs = piece.offset or (0,) * len(piece.shape)
    starts = list(map(max, offset, theirs))
    ends = [
        min(a + n, b + m) for a, n, b, m in zip(offset, shape, theirs, piece.shape, strict=True)
    ]
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    if any(size <= 0 for size in sizes):
        return None
    skipped = sum((s - t) * k for s, t, k in zip(starts, theirs, piece.strides, strict=True))
    stored = replace(
        piece,
        shape=sizes,
        offset_bytes=piece.offset_bytes + skipped * piece.item_bytes,
        span_bytes=span(sizes, piece.strides) * piece.item_bytes,
        global_shape=None,
        offset=None,
    )
    place = (slice(s - o, e - o) for s, e, o in zip(starts, ends, offset, strict=True))
    return Overlap(stored, tuple(place))


class Shards:
    def __init__(
        self, tensors_of: Callable[[int], list[Stored]], ranks: int, near: int, name: str
    ) -> None:
        """Ranks are looked at from `near` outwards, and only until a box is covered.

        `tensors_of` gives a rank's tensors as its values have marked them.
        """
        self._tensors_of, self._name = tensors_of, name
        self._order = sorted(range(ranks), key=lambda rank: abs(rank - near))
        self._by_name: dict[int, dict[str, list[Stored]]] = {}
        self._joined: dict[int, list[Stored]] = {}

    def join(self, pieces: list[Stored]) -> None:
        """Says which shards make up a tensor whose name, a position, means another elsewhere."""
        self._joined.update(dict.fromkeys(map(id, pieces), pieces))

    def _named(self, rank: int, name: str) -> list[Stored]:
        if rank not in self._by_name:
            found = defaultdict(list)
            for stored in self._tensors_of(rank):
                if stored.boxes != []:
                    found[stored.name].append(stored)
            self._by_name[rank] = found
        return self._by_name[rank][name]

    def _counterpart(self, own: Stored, rank: int) -> Stored | None:
        """Two paths can come to one name, and are then told apart by their order."""
        position = [id(stored) for stored in self._named(own.rank, own.name)].index(id(own))
        return next(iter(self._named(rank, own.name)[position:]), None)

    def _pieces(self, own: Stored) -> Iterator[Stored]:
        yield from own.boxes or [own]
        if own.global_shape is None:
            return
        facts = (own.dtype, own.item_bytes, own.global_shape)
        by_name = (self._counterpart(own, rank) for rank in self._order if rank != own.rank)
        for piece in self._joined.get(id(own), by_name):
            if piece and (piece.dtype, piece.item_bytes, piece.global_shape) == facts:
                yield from piece.boxes or [piece]

    def covering(self, own: Stored, offset: Sequence[int], shape: Sequence[int]) -> list[Overlap]:
        missing, seen, found = math.prod(shape), set(), []
        pieces = self._pieces(own)
        while missing > 0 and (piece := next(pieces, None)):
            if (piece.offset, piece.shape) in seen or 0 in piece.shape:
                continue
            seen.add((piece.offset, piece.shape))
            if overlap := _overlap(piece, offset, shape):
                found.append(overlap)
                missing -= math.prod(overlap.stored.shape)
        if missing:
            raise MismatchError(
                f"the shards of {own.name} in {self._name} do not make up the whole tensor. Leave "
                "it out"
            )
        return found
