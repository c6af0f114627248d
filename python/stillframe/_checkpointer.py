import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, Literal

from . import _arguments, _frameworks, _lifetime, _native, _random
from ._capture import Capture, collector_paused, encode_extra
from ._encode import Encoder
from ._errors import EmptyError, Error, UsageError
from ._native import check, lib
from ._reader import Reader
from ._restore import Restore


class Pending:
    """A snapshot on its way to the store."""

    __module__ = "stillframe"

    def __init__(self, step: int, settle: Callable[[], None]) -> None:
        self.step = step
        self._settle: Callable[[], None] | None = settle
        self._error: Error | None = None

    def wait(self) -> None:
        """Returns once the snapshot is durable, and raises if it cannot be."""
        if settle := self._settle:
            settle()
        if self._error:
            raise self._error


def _check_state(state: Any) -> bool:
    """Returns whether it has an optimizer, whose steps will fence."""
    if not isinstance(state, Mapping) or not all(type(name) is str for name in state):
        raise UsageError(
            f"the state is a {type(state).__name__} that does not map names to things. Pass a "
            'dict, such as {"model": model, "optim": optim}'
        )
    for name, value in state.items():
        scalar = hasattr(value, "dtype") and not _frameworks.of_array(value)
        if isinstance(value, (int, float, complex, str, bytes)) or (
            scalar and not _frameworks.stateful(value)
        ):
            raise UsageError(
                f"state[{name!r}] is a bare {type(value).__name__}, which cannot change or be "
                f"restored in place. Pass it as step(n, extra={{{name!r}: ...}}), and read it back "
                "from ckpt.extra"
            )
    encoder = Encoder(rehearsal=True)
    encoder.encode_all(dict(state))
    return encoder.saw_optimizer


class Checkpointer:
    """Snapshots `state` into `location` as training runs, and restores it in place.

    `state` maps names to modules, optimizers, anything else with state_dict() and
    load_state_dict(), random generators, tensors, arrays, dicts and lists. See docs/python.md.
    """

    __module__ = "stillframe"

    def __init__(
        self,
        location: _arguments.Location,
        state: Mapping[str, Any],
        *,
        every: int | Literal["auto"] = "auto",
        keep: int | None = 3,
        keep_every: int | None = None,
        copies: int = 1,
        compress: bool = False,
        meta: Any = None,
        fresh: bool = False,
        staging_bytes: int | None = None,
        spare_bytes: int | None = None,
    ) -> None:
        path = _arguments.location(location)
        if copies != 1:
            raise UsageError(f"copies is {copies!r}, and this version keeps one. Leave it out")
        if compress:
            raise UsageError(f"compress is {compress!r}, and this version cannot. Leave it out")
        number = _arguments.optional_number
        options = _native.Options(
            size=ctypes.sizeof(_native.Options),
            every=_native.AUTO
            if every == "auto"
            else _arguments.whole_number("every", every, 1, ', or "auto"'),
            keep=number("keep", keep, 1, 0),
            keep_every=number("keep_every", keep_every, 1, 0),
            staging_bytes=number("staging_bytes", staging_bytes, 1, _native.AUTO),
            spare_bytes=number("spare_bytes", spare_bytes, 0, _native.AUTO),
            meta=_arguments.meta(meta),
            start=_native.START_FRESH if fresh else _native.START_RESUME,
        )
        if _frameworks.if_in_use("torch"):
            _frameworks.named("torch_objects").check_one_process()
        self._has_optimizer = _check_state(state)

        self.resumed = False
        self.extra: Any = {}
        self._state = state
        self._starting_over = fresh
        self._prepared = False
        self._encoded_extra: bytes | None = None
        self._capture = Capture()
        self._pending: Pending | None = None
        self._unhook: Callable[[], None] | None = None
        self._stats: dict[str, Any] = {}
        self._process = os.getpid()
        # Lets other threads wait and read the stats while this one closes.
        self._handle_lock = threading.RLock()
        self._location = os.path.realpath(path)
        _lifetime.close_previous(self._location)
        self._handle: ctypes.c_void_p | None = ctypes.c_void_p()
        check(lib.sf_open(path, options, self._handle))
        _lifetime.remember(self._location, self.close)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def restore(
        self, step: int | None = None, *, tag: str | None = None, skip: Iterable[str] = ()
    ) -> int:
        """Loads the newest intact snapshot, or the one named, and returns its step.

        Returns 0 on a run that never committed one. `skip` names what to leave as it is.
        """
        skipped = _arguments.paths("skip", skip)
        self.wait()
        try:
            if self._starting_over and step is None and tag is None:
                raise EmptyError
            reader = Reader(self._location, step, tag)
        except EmptyError:
            check(lib.sf_resume(self._open_handle(), None))
            return 0
        with closing(reader), collector_paused():
            restore = reader.read_newest_intact(
                lambda reading: Restore(reading, dict(self._state), skipped)
            )
            restore.apply()
            check(lib.sf_resume(self._open_handle(), reader.handle))
        self.resumed, self._starting_over = True, False
        self.extra, self._encoded_extra = {}, None
        self._set_extra(restore.extra)
        return restore.step

    def step(self, n: int, extra: Any = None) -> bool:
        """Counts `n` finished optimizer steps, and snapshots if the schedule says so."""
        n = _arguments.whole_number("the step", n, 0)
        due = self._due(n, _native.FOR_STEP)
        self._set_extra(extra)
        if due:
            self._take(n, None)
        elif not self._prepared:
            self._prepared = True
            encoder = Encoder(stable_parameters=self._has_optimizer)
            check(lib.sf_prepare(self._handle, self._describe(encoder)))
        return due

    def save(self, n: int, extra: Any = None, *, tag: str | None = None) -> Pending:
        """Always snapshots. The tensors may be changed as soon as it returns."""
        n = _arguments.whole_number("the step", n, 0)
        encoded_tag = _arguments.tag(tag)
        self._due(n, _native.FOR_SAVE)
        self._set_extra(extra)
        pending = self._take(n, encoded_tag)
        self._capture.let_go()
        return pending

    def fence(self) -> None:
        """After this, parameters and optimizer state may change. Optimizer steps call it."""
        self._open_handle()
        self._fence()
        self._settle(_native.UNTIL_DURABLE, 0)

    def wait(self) -> None:
        """Returns once every snapshot so far is durable, and older ones are pruned."""
        self._open_handle()
        while not self._settle(_native.UNTIL_PRUNED):
            pass
        self._capture.let_go()

    def stats(self) -> dict[str, Any]:
        """Counts, memory and timings. They stay readable after close()."""
        with self._handle_lock:
            if self._handle and self._process == os.getpid():
                stats = _native.Stats(size=ctypes.sizeof(_native.Stats))
                lib.sf_get_stats(self._handle, stats)
                self._stats = {name: getattr(stats, name) for name, *_ in stats._fields_[1:]}
                self._stats["io"] = _native.text(stats.io)
                if stats.durable_step < 0:
                    self._stats["durable_step"] = None
            return dict(self._stats)

    def close(self) -> None:
        """Waits until everything is durable, and raises if it is not."""
        if not self._handle or self._process != os.getpid():
            return
        try:
            self.wait()
        except Error:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        _lifetime.forget(self._location)
        if self._unhook:
            self._unhook()
        with self._handle_lock:
            self.stats()
            handle, self._handle = self._handle, None
            self._capture, self._state = Capture(), {}
            check(lib.sf_close(handle))

    def _open_handle(self) -> ctypes.c_void_p:
        if self._process != os.getpid():
            raise UsageError("this Checkpointer belongs to the process that forked. Make a new one")
        if not self._handle:
            raise UsageError(
                f"the Checkpointer for {_native.text(self._location)} is closed, by close() or by "
                "a newer one on that location. Make a new one"
            )
        return self._handle

    def _set_extra(self, extra: Any) -> None:
        if extra is not None:
            self._encoded_extra, self.extra = encode_extra(extra), extra

    def _conclude(self, pending: Pending | None, error: Error | None) -> None:
        if pending and pending._settle:
            pending._error, pending._settle = error, None
        if error:
            raise error

    def _settle(self, until: int, timeout_ms: int = _native.WAIT_SLICE_MS) -> bool:
        """Returns whether the latest snapshot got that far. Raises its failure, once."""
        with self._handle_lock:
            pending = self._pending
            status = lib.sf_wait(self._open_handle(), until, timeout_ms)
            error = _native.error_for(status)
            if status != _native.PENDING:
                self._conclude(pending, error)
            return bool(status != _native.PENDING)

    def _due(self, n: int, reason: int) -> bool:
        due = ctypes.c_bool()
        status = _native.PENDING
        while status == _native.PENDING:
            status = lib.sf_due(self._open_handle(), n, reason, _native.WAIT_SLICE_MS, due)
            error = _native.error_for(status)
            if error and status == _native.INVALID:
                raise error
            if error or due:
                self._conclude(self._pending, error)
        return due.value

    def _describe(self, encoder: Encoder) -> _native.State:
        state = dict(self._state)
        return self._capture.describe(encoder, state, _random.state(), self._encoded_extra)

    def _take(self, n: int, tag: bytes | None) -> Pending:
        capture = self._capture
        with collector_paused():
            if capture.still_in_place():
                check(lib.sf_digest_ahead(self._handle, capture.streams()))
            capture.hold([])
            encoder = Encoder(stable_parameters=self._has_optimizer)
            check(lib.sf_take(self._handle, self._describe(encoder), tag))
            capture.hold(encoder.stable_storages)
            self._has_optimizer = encoder.saw_optimizer
            del encoder
        if capture.holding and not self._unhook:
            self._unhook = _frameworks.named("torch_objects").before_optimizer_steps(self._fence)
        self._prepared, self._starting_over = True, False

        def settle() -> None:
            while pending._settle:
                self._settle(_native.UNTIL_DURABLE)

        pending = self._pending = Pending(n, settle)
        return pending

    def _fence(self) -> None:
        """Raises no background failure, since it runs inside the user's optimizer."""
        capture = self._capture
        if not capture.holding or self._process != os.getpid():
            return
        if capture.still_in_place():
            check(lib.sf_fence(self._handle, capture.streams()))
        else:
            # Memory was freed under the snapshot, and a kernel that read it would fault.
            check(lib.sf_fence_without_spare(self._handle))
        capture.let_go()
