"""An open snapshot, and the reads that fill tensors from it."""

import ctypes
import importlib.util
import json
import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from stillframe._arrays import backends
from stillframe._arrays.protocol import ArrayBackend
from stillframe._binding import arguments, interruptible, native
from stillframe._binding.errors import DamagedError, Error, MismatchError
from stillframe._binding.native import HOST, check, lib
from stillframe._binding.progress import Progress
from stillframe._binding.table import TRAINED, Memory, has_gaps, row_major
from stillframe._core.shards import Shards
from stillframe._tree.assembly import Assembly
from stillframe._tree.decode import InManifest, Stored, decode, without_ranges

DOCUMENT_START = b'{"stillframe":1,'
_TARGET_WORDS, _SIZE_WORD, _DEVICE_WORD = 5, 2, 4

_RANK_BITS = 20
_UNTRAINED = 1 << 18  # SF_STORED_UNTRAINED

T = TypeVar("T")


class Part(NamedTuple):
    """One saved rank's document. Its records give tensors as rows of `tensors`."""

    rank: int
    tensors: list[Stored]
    state: Any
    optimizers: Any
    built: Any
    beside: Any
    random: Any
    extra: Any  # if that was too large for the commit


class Facts(NamedTuple):
    """What the manifest says of a tensor's values."""

    content: int  # the same wherever they are the same
    trained: bool | None  # None if the snapshot does not say


class Reader:
    """With a `checkpointer` it reads to resume, together with the job's other ranks.

    With an `origin` too, they read that run in place of their own.
    """

    def __init__(
        self,
        location: bytes,
        step: int | None,
        tag: str | None,
        checkpointer: ctypes.c_void_p | None = None,
        *,
        in_team: bool = False,
        origin: bytes | None = None,
    ) -> None:
        selector = native.Selector(
            arguments.optional_number("step", step, 0, -1), arguments.tag(tag)
        )
        self.location = native.text(origin or location)
        self.handle = ctypes.c_void_p()
        # A reader for resuming uses its checkpointer, so the calls of the two take turns.
        self.subject: Hashable = location if checkpointer else object()
        self._in_team = in_team
        self._rank, self._failed_in_round = 0, False
        opener = lib.sf_resume_reader if checkpointer else lib.sf_reader_open
        try:
            if origin:
                self._choose(lib.sf_origin_reader, checkpointer, origin, selector, self.handle)
            else:
                self._choose(opener, checkpointer or location, selector, self.handle)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        hurried = isinstance(sys.exc_info()[1], KeyboardInterrupt) or interruptible.is_busy(
            self.subject
        )
        interruptible.close(
            self.subject, partial(lib.sf_reader_close, self.handle), patient=not hurried
        )

    def _choose(self, function: Any, *arguments: Any) -> None:
        interruptible.run(self.subject, partial(function, *arguments), has_rounds=self._in_team)

    @property
    def info(self) -> Any:
        return lib.sf_reader_contents(self.handle).contents.info.contents

    def contents(self, rank: int) -> Any:
        contents = ctypes.POINTER(native.Contents)()
        interruptible.run(
            self.subject, partial(lib.sf_reader_rank_contents, self.handle, rank, contents)
        )
        return contents.contents

    def fingerprints(self, rank: int) -> "array[int]":
        """For each of that rank's tensors, the two words of an sf_fingerprint."""
        contents, words = ctypes.pointer(native.Contents()), array("Q")

        def call() -> int:
            if status := lib.sf_reader_rank_contents(self.handle, rank, contents):
                return int(status)
            words.frombytes(bytes(16 * contents.contents.tensor_count))
            fingerprints = native.pointer_into(words, "sf_fingerprint")
            return int(lib.sf_reader_rank_fingerprints(self.handle, rank, fingerprints))

        interruptible.run(self.subject, call)
        return words

    def read(self, rank: int, targets: "array[int]") -> int:
        """Takes the words of some sf_targets, and returns the library's status."""
        first, count = native.pointer_into(targets, "sf_target"), len(targets) // _TARGET_WORDS
        return int(lib.sf_reader_rank_read(self.handle, rank, first, count))

    def union(self, names: set[str]) -> set[str]:
        """The union of all ranks' names. Call it within together(), so that failures are shared.

        The rank with the most to add sends it, until none has any. So equal ranks cost one round.
        """
        known: set[str] = set()
        while True:
            text = json.dumps(list(names - known)).encode() if names - known else b""
            bid = len(text) << _RANK_BITS | self._rank
            (best,) = self._largest(array("Q", [bid]))
            if not (size := best >> _RANK_BITS):
                return known
            words = array("Q", (text if bid == best else b"").ljust(size + -size % 8, b"\0"))
            known.update(json.loads(self._largest(words).tobytes()[:size]))

    def _largest(self, words: "array[int]") -> "array[int]":
        status = lib.sf_reader_max(self.handle, native.pointer_into(words, "uint64_t"), len(words))
        self._failed_in_round = status != native.OK
        check(status)
        return words

    def together(self, action: Callable[[], T]) -> T:
        """If it fails on any rank, it fails on all, and in the same way."""
        try:
            result = action()
        except Exception as error:
            if self._failed_in_round:  # That round was the vote.
                self._failed_in_round = False
                raise
            message = str(error).encode(errors="replace")
            own = native.status_for(error)
            status = lib.sf_reader_vote(self.handle, own, message)
            if status != own:
                check(status)
            raise
        check(lib.sf_reader_vote(self.handle, native.OK, None))
        return result

    def read_newest_intact(self, plan: Callable[["Reading"], T], rank: int, ranks: int) -> T:
        """Plans and reads, and does both again on the snapshot before if one is damaged."""
        written, self._rank = False, rank
        while True:
            reading = Reading(self, rank, ranks)
            try:
                result = self.together(partial(reading.planned, plan))
                written = True
                self.together(reading.read)
                return result
            except MismatchError as error:
                if not written:
                    raise
                raise DamagedError(
                    "a damaged snapshot has partly filled the state, and the one before cannot "
                    f"stand in: {error}"
                ) from error
            except DamagedError:
                pass
            # What was allocated for this snapshot must go before the next is planned.
            result = None  # type: ignore[assignment]
            reading.discard()
            self._choose(lib.sf_reader_fall_back, self.handle)


@cache
def _memory_and_swap() -> float:
    try:
        with open("/proc/meminfo") as lines:
            rows = [line.split() for line in lines]
    except OSError:
        return math.inf
    return 1024 * sum(int(row[1]) for row in rows if row[0] in ("MemTotal:", "SwapTotal:"))


def _stored(entry: Any, rank: int) -> Stored:
    tensor, dimensions = entry.tensor, entry.tensor.dimensions
    stored = Stored(
        native.text(tensor.name),
        native.text(tensor.dtype),
        tensor.item_bytes,
        tuple(tensor.shape[:dimensions]),
        tuple(tensor.strides[:dimensions]),
        tensor.device,
        entry.buffer,
        entry.offset_bytes,
        entry.span_bytes,
        rank,
    )
    if tensor.global_shape:
        stored.global_shape = tuple(tensor.global_shape[:dimensions])
        stored.offset = tuple(tensor.global_offset[:dimensions])
    return stored


def _is_trained(flags: int) -> bool | None:
    return bool(flags & TRAINED) if flags & (TRAINED | _UNTRAINED) else None


def _identity(stored: Stored) -> tuple[str, int, int]:
    return stored.name, stored.buffer, stored.offset_bytes


class Reading:
    """One snapshot's values, and where its bytes are to go. Nothing is written until the read."""

    def __init__(self, reader: Reader, rank: int, ranks: int) -> None:
        """For `rank` of a job of `ranks`; or with no `ranks`, for that rank of the snapshot."""
        info = reader.info
        self.step: int = info.step
        self.name = f"step {info.step} of {reader.location}"
        self.has_own_part = rank < info.ranks
        self.rank, self.ranks = rank, ranks
        self.saved_ranks: int = info.ranks
        self.union, self.fingerprints = reader.union, reader.fingerprints
        self.gpu_moves: dict[int, int] = {}  # from saved ordinals to this job's
        self._reader = reader
        self._parts: dict[int, Part] = {}
        self._facts: dict[int, dict[Any, Facts]] = {}
        self._rank = rank % info.ranks if ranks else rank
        self._tensors: dict[int, list[Stored]] = {}
        self._shards = Shards(
            self._marked_tensors, info.ranks, rank * info.ranks // max(ranks, 1), self.name
        )
        self.join_shards = self._shards.join
        self._targets: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._buffer_bytes: dict[int, list[int]] = {}
        self.assembly = Assembly(self._new_stored)
        self.new, self.finished = self.assembly.new, self.assembly.finished
        self._host_bytes = 0
        self._buffers: dict[Any, Any] = {}
        self._views: dict[Any, Any] = {}
        self._wanted: set[tuple[int, ...]] = set()
        self._copies: list[tuple[ArrayBackend, Any, Any]] = []
        self._written: dict[ArrayBackend, list[Any]] = {}

    def _tensors_of(self, rank: int) -> list[Stored]:
        if rank not in self._tensors:
            contents = self._reader.contents(rank)
            entries = contents.tensors[: contents.tensor_count]
            self._tensors[rank] = [_stored(entry, rank) for entry in entries]
            self._buffer_bytes[rank] = contents.buffer_bytes[: contents.buffer_count]
        return self._tensors[rank]

    def _marked_tensors(self, rank: int) -> list[Stored]:
        """Only a rank's values say which rows are boxes of one shard, and they cost a decoding."""
        if b'{"$boxes":' in self._reader.contents(rank).values:
            return self.part(rank).tensors
        return self._tensors_of(rank)

    def planned(self, plan: Callable[["Reading"], T]) -> T:
        self._decode()
        with self.interpreting():
            return plan(self)

    def _decode(self) -> None:
        self.own = own = self.part(self._rank)
        extra = self._reader.info.extra
        self.extra = decode(extra, [], self.name) if extra else None
        if isinstance(self.extra, InManifest):
            self.extra = self._extra_of(self.extra.rank)
        self.state: Any = own.state
        self.tensors = own.tensors
        self.optimizers: Any = own.optimizers
        self.built: Any = own.built
        self.beside: Any = own.beside
        self.random: Any = own.random

    def _extra_of(self, rank: Any) -> Any:
        is_saved = type(rank) is int and 0 <= rank < self.saved_ranks
        if not is_saved or (extra := self.part(rank).extra) is None:
            raise DamagedError(f"{self.name} lacks the extra that its commit names")
        return extra

    def part(self, rank: int) -> Part:
        if rank not in self._parts:
            self._parts[rank] = self._decode_part(rank)
        return self._parts[rank]

    def _decode_part(self, rank: int) -> Part:
        values, tensors = self._reader.contents(rank).values, self._tensors_of(rank)
        if values.startswith(DOCUMENT_START):
            document = decode(values, tensors, self.name, read=self._read_value)
        else:
            # A C program wrote it: all there is to go by is the tensors' names.
            framework = "torch" if importlib.util.find_spec("torch") else "numpy"
            for stored in tensors:
                stored.framework = framework
            document = {"state": {stored.name: stored for stored in tensors}}
        with self.interpreting():
            return Part(
                rank,
                tensors,
                document.get("state"),
                without_ranges(document.get("optimizers", [])),
                document.get("built", {}),
                document.get("beside", {}),
                without_ranges(document.get("random")),
                document.get("extra"),
            )

    def facts(self, stored: Stored) -> Facts:
        if (rank := stored.rank) not in self._facts:
            entries, contents = self._reader.contents(rank).tensors, self.fingerprints(rank)[::2]
            self._facts[rank] = {
                _identity(tensor): Facts(contents[row], _is_trained(entries[row].tensor.flags))
                for row, tensor in enumerate(self._tensors_of(rank))
            }
        return self._facts[rank][_identity(stored)]

    @contextmanager
    def interpreting(self) -> Iterator[None]:
        """Stored values may have any shape at all, and a framework may refuse them in any way."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"cannot load {self.name}: {error!r:.500}. Leave that part out, or name another "
                "step"
            ) from error

    def _want(self, stored: Stored, offset: int, size: int, address: int, device: int) -> None:
        target = (stored.buffer, offset, size, address, device)
        if size and (stored.rank, *target) not in self._wanted:
            self._wanted.add((stored.rank, *target))
            self._targets[stored.rank].extend(target)

    def _new_stored(self, stored: Stored, device: Any) -> Any:
        framework = backends.named(stored.framework)
        make = self._new_tensor if stored.shape == stored.whole_shape else self._new_whole
        moved = self.gpu_moves.get(stored.device)
        placed = stored if moved is None else replace(stored, device=moved)
        return make(stored, framework, framework.place(placed, device))

    def peek(self, stored: Stored) -> Any:
        """A small tensor's values at once, for a plan that depends on them."""
        framework = backends.named(stored.framework)
        buffer, address = self._allocate(framework, stored.span_bytes, HOST)
        target = array("q", (stored.buffer, stored.offset_bytes, stored.span_bytes, address, HOST))
        interruptible.run(self._reader.subject, partial(self._reader.read, stored.rank, target))
        return framework.view(buffer, 0, stored)

    def _read_value(self, stored: Stored, kind: type) -> Any:
        """At once, so that a plan finds the same plain value wherever that was stored."""
        size = stored.span_bytes
        self._claim_host_memory(size)
        value = kind(size)

        # It holds the value, since after Ctrl-C it may outlast its caller.
        def read() -> int:
            if kind is bytes:
                address = ctypes.cast(value, ctypes.c_void_p).value or 0
            else:
                address = ctypes.addressof(ctypes.c_char.from_buffer(value))
            target = array("q", (stored.buffer, stored.offset_bytes, size, address, HOST))
            return self._reader.read(stored.rank, target)

        interruptible.run(self._reader.subject, read)
        return value

    def _allocate(self, framework: ArrayBackend, size: int, device: int) -> Any:
        self._claim_host_memory(size if device == HOST else 0)
        return framework.allocate(size, device)

    def _claim_host_memory(self, size: int) -> None:
        """Linux lends memory that it lacks, and kills the process once the read fills it."""
        self._host_bytes += size
        if self._host_bytes > _memory_and_swap():
            raise Error(
                f"cannot load {self.name}: its tensors need more than this machine's "
                f"{_memory_and_swap() / 1e9:.1f} GB of memory and swap. Load a part of it, with "
                "keys= or skip="
            )

    def _new_tensor(
        self, stored: Stored, framework: ArrayBackend, device: int, *, alone: bool = False
    ) -> Any:
        # A view that starts between two of its items cannot share the whole buffer.
        shares = not alone and stored.offset_bytes % stored.item_bytes == 0
        start = 0 if shares else stored.offset_bytes
        size = self._buffer_bytes[stored.rank][stored.buffer] if shares else stored.span_bytes
        where = (stored.framework, device, stored.rank, stored.buffer, start, size)
        if where not in self._buffers:
            self._buffers[where], address = self._allocate(framework, size, device)
            self._want(stored, start, size, address, device)
        layout = (stored.offset_bytes, stored.dtype, stored.shape, stored.strides)
        which = (where, layout, *map(bool, stored.options.values()))
        if which not in self._views:
            view = framework.view(self._buffers[where], stored.offset_bytes - start, stored)
            self._views[which] = (
                framework.with_options(view, stored.options) if stored.options else view
            )
        return self._views[which]

    def _new_whole(self, stored: Stored, framework: ArrayBackend, device: int) -> Any:
        shape = stored.whole_shape
        overlaps = self._shards.covering(stored, (0,) * len(shape), shape)
        pieces = [(s.rank, s.buffer, s.offset_bytes, s.shape, s.strides) for s, _ in overlaps]
        which = (device, shape, stored.dtype, *pieces, *map(bool, stored.options.values()))
        if which not in self._views:
            buffer, _ = self._allocate(framework, math.prod(shape) * stored.item_bytes, device)
            view = framework.view(buffer, 0, replace(stored, shape=shape, strides=row_major(shape)))
            for piece, place in overlaps:
                self._into(framework.part_of(view, place), piece, framework, alone=True)
            self._views[which] = (
                framework.with_options(view, stored.options) if stored.options else view
            )
        return self._views[which]

    def into(
        self, live: Any, offset: tuple[int, ...], stored: Stored, framework: ArrayBackend
    ) -> list[tuple[Any, Stored]]:
        """Fills the box at `offset` of the whole tensor. Returns each part and what goes there."""
        origin = (0,) * len(stored.whole_shape)
        if (offset or origin, tuple(live.shape)) == (stored.offset or origin, stored.shape):
            self._into(live, stored, framework, alone=False)
            return [(live, stored)]
        overlaps = self._shards.covering(stored, offset or origin, tuple(live.shape))
        parts = [(framework.part_of(live, place), piece) for piece, place in overlaps]
        for part, piece in parts:
            self._into(part, piece, framework, alone=True)
        return parts

    def _into(self, live: Any, stored: Stored, framework: ArrayBackend, *, alone: bool) -> None:
        """Straight into the live tensor if its items lie the same way; else through the host."""
        memory: Memory | None = framework.memory_of(live)
        if memory and lies_alike(memory, stored):
            self._want(
                stored, stored.offset_bytes, stored.span_bytes, memory.address, memory.device
            )
            self._written.setdefault(framework, []).append(live)
        else:
            plain = replace(stored, framework=framework.NAME, options={})
            loaded = self._new_tensor(plain, framework, HOST, alone=alone)
            self._copies.append((framework, live, loaded))

    def read(self) -> None:
        sizes = (sum(targets[_SIZE_WORD::_TARGET_WORDS]) for targets in self._targets.values())
        progress = Progress(self.name, sum(sizes))
        devices = {d for t in self._targets.values() for d in t[_DEVICE_WORD::_TARGET_WORDS]}
        if gpus := devices - {HOST}:
            backends.training().await_current_streams(gpus)
        for rank, targets in self._targets.items():
            progress.read(self._reader.subject, partial(self._reader.read, rank, targets))
        progress.finish()
        for framework, live, loaded in self._copies:
            framework.copy(live, loaded)
        for framework, written in self._written.items():
            framework.note_written(written)
        self.discard()

    def discard(self) -> None:
        for held in (self._buffers, self._views, self._copies, self._written):
            held.clear()


def lies_alike(memory: Memory, stored: Stored) -> bool:
    return _lie_alike(stored.shape, tuple(memory.strides), stored.strides)


@lru_cache(maxsize=256)  # A model has many tensors, of few shapes.
def _lie_alike(shape: tuple[int, ...], ours: tuple[int, ...], theirs: tuple[int, ...]) -> bool:
    return not has_gaps(shape, theirs) and all(
        size <= 1 or one == other for size, one, other in zip(shape, ours, theirs, strict=True)
    )
