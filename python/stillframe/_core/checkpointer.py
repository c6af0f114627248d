"""The Checkpointer: its public calls, and how it takes a snapshot and closes."""

import ctypes
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from stillframe._arrays import backends
from stillframe._binding import arguments, interruptible, native, suggestions
from stillframe._binding.errors import (
    EmptyError,
    Error,
    NotFoundError,
    RanksError,
    UsageError,
    announce,
    note,
    warn,
)
from stillframe._binding.handle import Handle
from stillframe._binding.native import check, lib
from stillframe._binding.pending import Pending
from stillframe._core import collectives, lifetime, preemption, random_state
from stillframe._core.capture import Capture, collector_paused
from stillframe._core.extra import ExtraCheck, encode_extra, place_extra
from stillframe._core.origin import Origin, origin
from stillframe._core.ranks import Ranks
from stillframe._core.reader import Reader, Reading
from stillframe._core.restore import Restore
from stillframe._core.source import StateSource
from stillframe._core.step_timer import StepTimer
from stillframe._tree.encode import Encoder

# A copy that takes longer than this goes to a thread, where Ctrl-C can stop it.
_QUICK_SECONDS = 0.1
_POLL_SECONDS = 0.01


class Checkpointer:
    """Snapshots `state` into `location` as training runs, and restores it in place.

    `state` maps names to modules, optimizers, anything else with state_dict() and
    load_state_dict(), random generators, tensors, arrays, dicts and lists.
    See docs/reference/python.md.
    """

    @suggestions.keywords
    def __init__(
        self,
        location: arguments.Location,
        state: Mapping[str, Any] | StateSource,
        *,
        every: int | str | timedelta = "auto",
        keep: int | Literal["auto"] | None = "auto",
        keep_every: int | None = None,
        copies: int = 1,
        compress: bool | Literal["auto"] = False,
        meta: Any = None,
        fresh: bool = False,
        staging_bytes: int | str | None = None,
        spare_bytes: int | str | None = None,
        outage_seconds: int | str | timedelta = 1800,
        distributed: bool = True,
        timeout_seconds: int | str | timedelta = 600,
        preemption: bool = True,
        check_finite: bool = True,
        overhead: float | str | None = None,
        daily_bytes: int | str | None = None,
    ) -> None:
        path = arguments.location(location)
        every_steps, every_seconds = arguments.every(every)
        check_finite = arguments.flag("check_finite", check_finite)
        distributed = arguments.flag("distributed", distributed)
        self._preemption = arguments.flag("preemption", preemption)
        options = native.Options(
            size=ctypes.sizeof(native.Options),
            every=every_steps,
            every_seconds=every_seconds,
            overhead=arguments.overhead(overhead),
            daily_bytes=arguments.size("daily_bytes", daily_bytes, 1, 0),
            compress=arguments.compress(compress),
            keep=arguments.keep(keep),
            keep_every=arguments.optional_number("keep_every", keep_every, 1, 0),
            staging_bytes=arguments.size("staging_bytes", staging_bytes, 1, native.AUTO),
            spare_bytes=arguments.size("spare_bytes", spare_bytes, 0, native.AUTO),
            meta=arguments.meta(meta),
            start=native.START_FRESH if arguments.flag("fresh", fresh) else native.START_RESUME,
            outage_seconds=arguments.whole_seconds("outage_seconds", outage_seconds, 0),
            copies=arguments.whole_number("copies", copies, 1),
            timeout_seconds=arguments.whole_seconds("timeout_seconds", timeout_seconds, 1),
            allow_non_finite=not check_finite,
        )
        self._location = arguments.canonical(path)
        source = self._source = state if isinstance(state, StateSource) else StateSource(state)
        source.open(self._location)
        self._timer, self._check_extra = StepTimer(), ExtraCheck()
        self._said_start = False
        self._captured: Any = None  # by this step's snapshot, which spares reading it again
        self._failures = lifetime.Failures()
        self._partly_restored = False
        self._has_begun = False  # until it has taken the run, sf_due() asks the store
        self._first_step = 0
        self._copied_step, self._copies_quickly = 0, False
        self._given_up = False  # Ctrl-C said not to wait for the latest snapshot
        self._capture = Capture()
        if check_finite:
            self._capture.excuse_non_finite(source.state)
        self._taken, self._taken_step = 0, 0  # of any kind
        self._unhook: Callable[[], None] | None = None
        self._turn_lock = threading.RLock()
        self._calls = 0  # under way, one within the other
        lifetime.close_previous(self._location)
        collectives.check_again_later(options)
        self._ranks = Ranks()
        if distributed:
            self._ranks.join(source.state, options)
        try:
            with self._ranks.rounds():
                self._handle = Handle(self._location, path, options)
        except BaseException:
            self._ranks.leave()
            raise
        source.last_step.among_ranks = self._ranks.are_several
        lifetime.remember(self._location, self._close_for_program)

    @property
    def resumed(self) -> bool:
        return self._source.resumed

    @property
    def extra(self) -> Any:
        return self._source.extra

    @extra.setter
    def extra(self, extra: Any) -> None:
        self._source.extra = extra

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object = None, *details: object
    ) -> None:
        if not kind:
            self._close()
            preemption.end_if_asked()
            return
        preemption.withdraw_interrupt()
        if self._ranks.are_several and issubclass(kind, Exception):
            # A dead rank's part never comes, so the launcher's signal must end the wait.
            preemption.forget(self._handle.request_stop)
            if preemption.is_asked() and not self._handle.settle(native.UNTIL_DURABLE):
                preemption.die()
        self._close(failure=error if isinstance(error, BaseException) else kind())

    @suggestions.keywords
    def restore(
        self, step: int | None = None, *, tag: str | None = None, skip: Iterable[str] = ()
    ) -> int:
        """Loads the newest intact snapshot, or the one named, and returns its step.

        Returns 0 on a run that never committed one. `skip` names what to leave as it is.
        """
        source, skipped = self._source, arguments.paths("skip", skip)
        with self._turn():
            self.wait()
            if source.script:
                source.record_script()
                source.script.settle()
            # The job may only be loading its best weights, and end here.
            if (step is not None or tag is not None) and not self._failures.under_way():
                self._store_in_passing(native.FOR_LEAVING)
            self._has_begun = source.is_from_origin = False
            try:
                reader = self._open_reader(step, tag)
            except EmptyError as remark:
                self._start_over()
                source.check_exactness()
                if source.origin:
                    return self._load_origin(source.origin)
                self._say_start(str(remark))
                return 0
            restore = self._load(reader, partial(source.plan_restore, skip=skipped))
            source.check_exactness()
            self._first_step = restore.step
            tiers = {"memory": " from memory", "peer": " from the machines' memory"}
            tier = tiers.get(self.stats()["resumed_from"], "")
            self._say(f"resumed step {restore.step} of {reader.location}{tier}")
            restore.log_changes()
            return restore.step

    @suggestions.keywords
    def start_from(
        self,
        location: arguments.Location,
        step: int | None = None,
        *,
        tag: str | None = None,
        keys: Iterable[str] | None = None,
        skip: Iterable[str] = (),
    ) -> int:
        """As restore(), but a run with no snapshot yet starts from one at `location`, or fails.

        With `keys` it takes just those entries, and returns 0. Without, it is a branch of that run.
        """
        self._source.origin = origin(self._source.state, location, step, tag, keys, skip)
        return self.restore()

    @suggestions.keywords
    def step(self, n: int, extra: Any = None) -> bool:
        """Counts `n` finished optimizer steps, and snapshots if the schedule says so."""
        n = arguments.whole_number("the step", n, 0)
        with self._timer, self._turn(), self._source.outlines.unchanging():
            if self._preemption:
                preemption.watch(self._handle.request_stop, self._timer, self._rescue)
            self._captured = None
            taken = self._snapshot(n, native.FOR_STEP, extra, None)
            if not (taken or self._source.prepared or (self.resumed and n == self._first_step)):
                self._source.prepared = True
                encoder = Encoder(stable_parameters=self._source.has_optimizer, trained=True)
                encoder.only_prepares = True
                with collector_paused():
                    check(lib.sf_prepare(self._handle.get(), self._describe(encoder)))
            if self._source.stores_last_step:
                self._source.note_step(n, self._source.state, self._captured)
            self._failures = lifetime.Failures()
            if number := lib.sf_stop_signal(self._handle.get()):
                self._stop(n, number)
            return taken

    @suggestions.keywords
    def save(self, n: int, extra: Any = None, *, tag: str | None = None) -> Pending:
        """Always snapshots. The tensors may be changed as soon as it returns."""
        n = arguments.whole_number("the step", n, 0)
        with self._turn():
            self._snapshot(n, native.FOR_SAVE, extra, arguments.tag(tag))
            self._capture.let_go()
            assert self._handle.pending
            return self._handle.pending

    def fence(self) -> None:
        """After this, parameters and optimizer state may change. Optimizer steps call it."""
        self._handle.get()
        self._fence()
        self._handle.settle(native.UNTIL_DURABLE, 0)

    def wait(self) -> None:
        """Returns once every snapshot so far is durable or dropped, and older ones are pruned."""
        self._handle.get()
        taken = self._taken
        while not self._handle.settle(native.UNTIL_PRUNED):
            pass
        with self._turn_lock:
            if taken == self._taken:
                self._capture.let_go()

    def stats(self) -> dict[str, Any]:
        """Counts, memory and timings. They stay readable after close()."""
        return self._handle.stats()

    def close(self) -> None:
        """Stores the last step, waits until everything is durable, and raises if it is not."""
        self._close(failure=self._failures.under_way())
        preemption.end_if_asked()

    def _wait_beside_training(self, pending: Pending) -> None:
        """For another thread. It holds no lock while it sleeps, so training is never kept out."""
        while pending._unsettled:
            time.sleep(_POLL_SECONDS)
            with self._turn_lock:
                if pending._unsettled:
                    self._handle.settle(native.UNTIL_DURABLE, 0)
        pending.wait()

    def _stop(self, n: int, number: int) -> None:
        try:
            self.wait()
        except KeyboardInterrupt:
            self._given_up = True
            raise
        if number == signal.SIGINT and self._ranks.own == 0:
            warn(f"step {n} of {native.text(self._location)} is saved, after Ctrl-C")
        preemption.note_saved(self._handle.request_stop, number)

    # ---- Restoring ----

    def _say(self, message: str) -> None:
        self._said_start = True
        if self._source.announces_start:
            (announce if self._ranks.own == 0 else note)(message)

    def _say_start(self, remark: str = "") -> None:
        """The line names the location, so that a mistyped one shows."""
        location = native.text(self._location)
        self._say(f"starting a new run in {location}, from {self._source.starts_from}{remark}")

    def _start_over(self) -> None:
        check(lib.sf_resume(self._handle.get(), None))
        self._source.last_step.forget()
        if not self._source.prepared:
            collectives.excuse()

    def _open_reader(self, step: int | None, tag: str | None, run: bytes | None = None) -> Reader:
        handle, in_team = self._handle.get(), self._ranks.are_several
        return Reader(self._location, step, tag, handle, in_team=in_team, origin=run)

    def _load(self, reader: Reader, plan: Callable[[Reading], Restore]) -> Restore:
        """Every restore goes through here, under any adapter. It closes the reader."""
        source = self._source

        def plan_to_fill(reading: Reading) -> Restore:
            planned = plan(reading)
            self._partly_restored = True
            source.last_step.forget()
            return planned

        with closing(reader), collector_paused():
            restore = reader.read_newest_intact(plan_to_fill, self._ranks.own, self._ranks.count)
            reader.together(restore.apply)
            if not source.is_from_origin:
                resume = partial(lib.sf_resume, self._handle.get(), reader.handle)
                interruptible.run(self._location, resume)
            # Memory that to_empty() left may have looked non-finite.
            if self._capture.excuses_any and reader.info.status == b"ok":
                self._capture.excuse_non_finite(source.state)
            if restore.resumes:
                collectives.excuse()
                self._ranks.resume(restore, reader.info.ranks)
                source.resumed, source.extra = True, {} if restore.extra is None else restore.extra
            self._partly_restored = False
        return restore

    def _load_origin(self, origin: Origin) -> int:
        # A program that catches the failure must not save the state as it was built.
        self._partly_restored = self._source.is_from_origin = True
        try:
            reader = self._open_reader(origin.step, origin.tag, origin.location)
        except NotFoundError as error:
            raise NotFoundError(
                f"the run in {native.text(self._location)} is new, and has nothing to start from: "
                f"{error}"
            ) from None
        restore = self._load(reader, partial(self._source.plan_start, origin=origin))
        entries = f"{', '.join(origin.keys)} in " if origin.keys else ""
        self._source.starts_from = f"{entries}step {restore.step} of {reader.location}"
        self._say_start()
        restore.log_changes()
        return restore.step if restore.resumes else 0

    # ---- Closing ----

    def _close_for_program(self, at_exit: bool) -> None:
        self._close(at_exit=at_exit, failure=self._failures.latest())

    def _close(self, *, at_exit: bool = False, failure: BaseException | None = None) -> None:
        if not self._handle.is_open:
            return
        interrupted = isinstance(failure, KeyboardInterrupt)
        with self._turn_lock:
            if not self._handle.is_open:
                return
            is_clean = not failure or lifetime.is_orderly(failure)
            if not is_clean:
                self._handle.explain_end(f"the job ended with {type(failure).__name__}")
            if gives_up := not is_clean and lifetime.is_own_fault(failure):
                lib.sf_give_up_on_ranks(self._handle.get())
            try:
                if (interrupted or at_exit) and self._leaves_behind(interrupted):
                    return
                with self._timer:
                    self.wait()
                    if is_clean and (cause := self._store_last_step(native.FOR_END)):
                        self._handle.explain_end(cause)
            except Exception as error:
                self._release()
                # It must not take the place of the failure that is ending the job.
                if not (gives_up and isinstance(error, RanksError)):
                    raise
                warn(str(error))
            except KeyboardInterrupt:
                self._given_up = True
                raise
            self._release()

    def _store_last_step(self, reason: int) -> str | None:
        """After wait(). Returns why the step stays unstored, if this rank is to say so."""
        last, n = self._source.last_step, lib.sf_unstored_step(self._handle.get())
        if n < 0 or not self._source.stores_last_step:
            return None
        if n != last.step:
            return "the call for that step failed"
        moved = last.what_has_moved(self._source.state, self.extra)
        if self._ranks.end_together(None if moved else n):
            with self._turn(), self._source.as_at_last_step():
                self._snapshot(n, reason, None, None)
            self.wait()
            return None
        if moved:
            return f"{moved} has changed since that step(). Call save() before the change"
        others = "another rank is not ending there, or cannot store it. Call save() on all ranks"
        return others if self._ranks.own == 0 else None

    def _store_in_passing(self, reason: int) -> None:
        """For a call that has another job to do, and goes on whatever comes of this."""
        try:
            self.wait()
            if cause := self._store_last_step(reason):
                location, step = native.text(self._location), self._source.last_step.step
                warn(f"step {step} is not stored in {location}: {cause}")
        except Error as error:
            warn(str(error))

    def _rescue(self) -> None:
        """From a signal handler, which the other ranks would not be in."""
        is_idle = self._handle.is_open and not self._calls
        if is_idle and not (self._ranks.are_several or self._partly_restored):
            with self._timer:
                self._store_in_passing(native.FOR_END)

    def _leaves_behind(self, interrupted: bool) -> bool:
        """After Ctrl-C the snapshot under way may finish, unless another ends that wait."""
        if not (interrupted or self._given_up) or self._handle.settle(native.UNTIL_DURABLE):
            return False
        snapshot = f"step {self._copied_step} of {native.text(self._location)}"
        if not self._given_up:
            warn(f"waiting until {snapshot} is durable. Press Ctrl-C again to give it up")
            return False
        self._release(patient=False)
        if self._handle.cancelled:
            return True
        message = f"{snapshot} may not be durable: Ctrl-C ended the wait. Earlier steps are intact"
        if not interrupted:
            raise Error(message)
        warn(message)
        return True

    def _release(self, *, patient: bool = True) -> None:
        if not self._handle.is_open:
            return
        lifetime.forget(self._location)
        if self._unhook:
            self._unhook()
        try:
            self._handle.close(patient=patient)
        finally:
            self._capture = Capture()
            self._source.close()
            self._failures.forget()
            preemption.forget(self._handle.request_stop)
            self._ranks.leave()

    # ---- Taking a snapshot ----

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Threads take turns. A signal handler may still cut in on the one whose turn it is."""
        self._handle.get()
        with self._turn_lock, self._ranks.rounds():
            interruptible.await_latest(self._location)
            self._calls += 1
            try:
                yield
            finally:
                self._calls -= 1

    def _take_if_due(self, n: int, reason: int, tag: bytes | None) -> bool:
        due = ctypes.c_bool()
        status = native.PENDING
        while status in (native.PENDING, native.CANCELLED):
            ask = partial(lib.sf_due, self._handle.get(), n, reason, native.WAIT_SLICE_MS, due)
            if self._has_begun or self._ranks.are_several:
                status, message = ask(), None
            else:
                status, message = interruptible.Call(self._location, ask).outcome()
            error = self._handle.error_for(status, message)
        if error and status == native.INVALID:
            raise error
        if self._handle.pending and (error or lib.sf_due_is_durable(self._handle.get())):
            self._handle.pending._conclude(error)
        if not error:
            lifetime.note_writing(self._location)
            if not self._said_start:
                self._say_start()
            self._has_begun |= n > self._first_step
        rolls_back = lib.sf_due_is_rollback(self._handle.get())
        if due:
            self._take(n, reason, tag)
        if error:
            raise error
        if rolls_back:
            self.wait()
        return due.value

    def _describe(self, encoder: Encoder) -> Any:
        source = self._source
        tree = source.describe(encoder, self._capture)
        self._captured = random_state.capture()
        random = (source.random or self._captured()) | self._ranks.random_state()
        rank = self._ranks.own
        encoded = encode_extra(source.extra, only_checks=encoder.only_prepares)
        extra, beside = place_extra(encoded, rank)
        return self._capture.describe(
            encoder, tree, random, extra, lambda walked: source.records(walked, rank) | beside
        )

    def _snapshot(self, n: int, reason: int, extra: Any, tag: bytes | None) -> bool:
        if self._partly_restored:
            raise UsageError(
                f"step {n} is not saved: restore() failed and left the state partly filled. "
                "Restore another step, or build the state again and make a new Checkpointer"
            )
        collectives.check(n)
        if n > self._first_step:
            lifetime.note_step()
        if extra is not None:
            self._check_extra(extra)
            self.extra = extra
        self._source.note_changes(reason == native.FOR_STEP)
        while True:
            before = self._taken
            try:
                return self._take_if_due(n, reason, tag)
            except UsageError:
                if self._taken == before:
                    raise
                # A signal handler saved in the middle of this call, and used up what was due.
                if self._taken_step > n and reason == native.FOR_STEP:
                    return False

    def _take(self, n: int, reason: int, tag: bytes | None) -> None:
        capture, durable = self._capture, lib.sf_due_is_durable(self._handle.get())
        with collector_paused():
            if is_readable := capture.is_readable():
                streams = capture.streams()
                check(lib.sf_digest_ahead(self._handle.get(), streams))
            capture.forget()
            encoder = Encoder(stable_parameters=self._source.has_optimizer, trained=True)
            state = self._describe(encoder)
            self._copied_step = n
            # After an interrupt, the snapshot may be under way all the same, and need its fence.
            taken = False
            try:
                self._copy(state, reason, tag)
                taken = True
            finally:
                capture.hold(encoder, is_readable, taken)
                self._hook_optimizers()
            self._source.has_optimizer = bool(encoder.optimizers)
            del encoder
        self._source.prepared = True
        self._taken, self._taken_step = self._taken + 1, n
        if durable:
            self._handle.note_durable_snapshot(n)

    def _hook_optimizers(self) -> None:
        if self._capture.holding and not self._unhook:
            self._unhook = backends.training().before_optimizer_steps(self._fence)

    def _copy(self, state: native.State, reason: int, tag: bytes | None) -> None:
        def note_cancel() -> None:
            self._handle.cancelled = self._given_up = True

        handle, since = self._handle.get(), time.monotonic()
        self._handle.cancelled = self._given_up = False
        # Ranks hold rounds in this call, and none may leave the others in one.
        if self._ranks.are_several or (self._copies_quickly and reason == native.FOR_STEP):
            check(lib.sf_take(handle, state, tag))
        else:
            call = partial(lib.sf_take, handle, state, tag)
            interruptible.take(self._location, handle, call, note_cancel)
        self._has_begun = True
        self._copies_quickly = time.monotonic() - since < _QUICK_SECONDS

    def _fence(self) -> None:
        """Raises no background failure, since it runs inside the user's optimizer."""
        capture = self._capture
        if not capture.holding or not self._handle.is_open:
            return
        with self._turn():
            if capture.is_in_place():
                streams = capture.streams()
                check(lib.sf_fence(self._handle.get(), streams))
            else:
                # Memory was freed under the snapshot, and a kernel that read it would fault.
                check(lib.sf_fence_without_spare(self._handle.get()))
            capture.let_go()


def check_options(
    owner: str, given: Iterable[str], own: Iterable[str], fixed: Iterable[str] = ()
) -> None:
    """For an adapter that takes its `own` options, and the Checkpointer's but the `fixed` ones."""
    known = {*inspect.signature(Checkpointer).parameters, *own} - {"location", "state", *fixed}
    suggestions.check_keywords(owner, given, sorted(known))
