"""An open snapshot, and the reads that fill tensors from it."""

import ctypes
import importlib.util
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any, TypeVar

from . import _arguments, _frameworks, _native
from ._decode import Composite, Stored, decode, rebuild
from ._errors import DamagedError, Error, MismatchError
from ._native import HOST, check, lib
from ._table import Memory, has_gaps

DOCUMENT_START = b'{"stillframe":1,'
_TARGET_WORDS = 5

T = TypeVar("T")


class Reader:
    def __init__(self, location: bytes, step: int | None, tag: str | None) -> None:
        selector = _native.Selector(
            _arguments.optional_number("step", step, 0, -1), _arguments.tag(tag)
        )
        self._location = _native.text(location)
        self.handle = ctypes.c_void_p()
        check(lib.sf_reader_open(location, selector, self.handle))

    def close(self) -> None:
        lib.sf_reader_close(self.handle)

    def read_newest_intact(self, plan: Callable[["Reading"], T]) -> T:
        """Plans and reads, and does both again on the snapshot before if one is damaged."""
        fell_back = False
        while True:
            reading = Reading(lib.sf_reader_contents(self.handle).contents, self._location)
            try:
                with reading.interpreting():
                    result = plan(reading)
            except MismatchError as error:
                if not fell_back:
                    raise
                raise DamagedError(
                    "a damaged snapshot has partly filled the state, and the one before cannot "
                    f"stand in: {error}"
                ) from error
            address, count = reading.targets.buffer_info()
            try:
                check(lib.sf_reader_read(self.handle, address, count // _TARGET_WORDS))
            except DamagedError:
                pass
            else:
                reading.finish()
                return result
            # What was allocated for this snapshot must go before the next is planned.
            del result
            reading.discard()
            check(lib.sf_reader_fall_back(self.handle))
            fell_back = True


def _stored(entry: _native.StoredTensor) -> Stored:
    tensor = entry.tensor
    return Stored(
        _native.text(tensor.name),
        _native.text(tensor.dtype),
        tensor.item_bytes,
        tuple(tensor.shape[: tensor.dimensions]),
        tuple(tensor.strides[: tensor.dimensions]),
        tensor.device,
        entry.buffer,
        entry.offset_bytes,
        entry.span_bytes,
    )


class Unfinished:
    """Stands for a composite tensor, which can be put together only once its parts are read."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.build = build


class Reading:
    """One snapshot's values, and where its bytes are to go. Nothing is written until the read."""

    def __init__(self, contents: _native.Contents, location: str) -> None:
        info = contents.info.contents
        self.step: int = info.step
        self.name = f"step {info.step} of {location}"
        self.extra = decode(info.extra, [], self.name) if info.extra else None
        self.targets = array("q")
        self._buffer_bytes: list[int] = contents.buffer_bytes[: contents.buffer_count]
        self._has_unfinished = False
        self._buffers: dict[Any, Any] = {}
        self._views: dict[Any, Any] = {}
        self._wanted: set[tuple[int, ...]] = set()
        self._copies: list[tuple[ModuleType, Any, Any]] = []
        self._written: dict[ModuleType, list[Any]] = {}

        tensors = [_stored(entry) for entry in contents.tensors[: contents.tensor_count]]
        values = contents.values
        if values.startswith(DOCUMENT_START):
            document = decode(values, tensors, self.name)
        else:
            # A C program wrote it: all there is to go by is the tensors' names.
            framework = "torch" if importlib.util.find_spec("torch") else "numpy"
            for stored in tensors:
                stored.framework = framework
            document = {"state": {stored.name: stored for stored in tensors}}
        self.state: Any = document.get("state")
        self.tensors = tensors
        self.optimizers: Any = document.get("optimizers", [])
        self.random: Any = document.get("random")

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

    def _want(self, buffer: int, offset: int, size: int, address: int, device: int) -> None:
        target = (buffer, offset, size, address, device)
        if size and target not in self._wanted:
            self._wanted.add(target)
            self.targets.extend(target)

    def new(self, saved: Any, device: Any = None) -> Any:
        """The saved value with new tensors, tied as they were."""
        if isinstance(saved, Stored):
            framework = _frameworks.named(saved.framework)
            return self._new_tensor(saved, framework, framework.place(saved, device))
        if isinstance(saved, Composite):
            return self.composite(saved, self.new(saved.parts, device), device)
        return rebuild(saved, lambda _, item: self.new(item, device))

    def composite(self, saved: Composite, parts: Any, device: Any) -> Unfinished:
        composites = _frameworks.named("torch_composites")
        kind = composites.find_class(saved.kind)
        details = self.new(saved.details, device)
        self._has_unfinished = True
        return Unfinished(
            lambda: composites.assemble(kind, self.finished(parts), self.finished(details))
        )

    def finished(self, value: Any) -> Any:
        """After the read: the value with its composite tensors put together."""
        if isinstance(value, Unfinished):
            return value.build()
        if not self._has_unfinished:
            return value
        return rebuild(value, lambda _, item: self.finished(item))

    def _new_tensor(self, stored: Stored, framework: ModuleType, device: int) -> Any:
        # A view that starts between two of its items cannot share the whole buffer.
        shares = stored.offset_bytes % stored.item_bytes == 0
        start = 0 if shares else stored.offset_bytes
        size = self._buffer_bytes[stored.buffer] if shares else stored.span_bytes
        where = (stored.framework, device, stored.buffer, start, size)
        if where not in self._buffers:
            self._buffers[where], address = framework.allocate(size, device)
            self._want(stored.buffer, start, size, address, device)
        layout = (stored.offset_bytes, stored.dtype, stored.shape, stored.strides)
        which = (where, layout, *map(bool, stored.options.values()))
        if which not in self._views:
            view = framework.view(self._buffers[where], stored.offset_bytes - start, stored)
            self._views[which] = framework.dress(view, stored.options) if stored.options else view
        return self._views[which]

    def into(self, live: Any, stored: Stored, framework: ModuleType) -> None:
        """Straight into the live tensor if its items lie the same way; else through the host."""
        memory: Memory | None = framework.memory_of(live)
        if memory and lies_alike(memory, stored):
            self._want(
                stored.buffer, stored.offset_bytes, stored.span_bytes, memory.address, memory.device
            )
            self._written.setdefault(framework, []).append(live)
        else:
            plain = replace(stored, framework=framework.NAME, options={})
            self._copies.append((framework, live, self._new_tensor(plain, framework, HOST)))

    def finish(self) -> None:
        for framework, live, loaded in self._copies:
            framework.copy(live, loaded)
        for framework, written in self._written.items():
            framework.note_written(written)
        self.discard()

    def discard(self) -> None:
        for held in (self._buffers, self._views, self._copies, self._written):
            held.clear()


def lies_alike(memory: Memory, stored: Stored) -> bool:
    return not has_gaps(stored.shape, stored.strides) and all(
        size <= 1 or ours == theirs
        for size, ours, theirs in zip(stored.shape, memory.strides, stored.strides, strict=True)
    )
