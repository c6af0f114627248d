"""Follows each pass over a DataLoader, and can begin one again where it was.

The loader draws the same numbers and gives the same batches as one that is not followed. The plain
Checkpointer and all the adapters build on this.
"""

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from stillframe._arrays import backends
from stillframe._arrays.torch.loaders import draws
from stillframe._arrays.torch.loaders.facts import has_workers, length_of, samplers_of
from stillframe._arrays.torch.loaders.probe import hides_state
from stillframe._arrays.torch.loaders.workers import Workers
from stillframe._binding.errors import MismatchError

# Their samplers use the global generators only as a pass starts.
_LIBRARIES = ("torch.", "torchdata.", "accelerate.", "lightning.", "pytorch_lightning.")
_CALLS_KEPT = 2  # beside those for the batches that workers have been asked for


class _Start(NamedTuple):
    """How the next iterator is to begin. See Follower.load() and rest()."""

    record: Mapping[str, Any] = {}
    skip: int = 0
    given: float = 0
    read: int = 0
    rests: bool = False


class Pass:
    """One iteration. It does not refer to the iterator, whose workers end when that is dropped."""

    def __init__(self, loader: Any, saved: Mapping[str, Any], skipped: int) -> None:
        under_way = loader.num_workers * (loader.prefetch_factor or 0)
        window = _CALLS_KEPT + under_way + (getattr(loader, "snapshot_every_n_steps", 1) or 1) - 1
        self.tape = draws.Tape(own_generators(loader), window, saved)
        self.batches = self.skipped = skipped
        self.has_ended = False
        self.thread: int | None = None  # the one that took the latest batch
        self.workers: Workers | None = None
        self.tapes_batches = False  # or else only their indices

    def record(self, *, given: int | None = None) -> dict[str, Any]:
        """For Follower.load(): to read again, or to skip to the latest batch or the one before."""
        record = {"draws": self.tape.notes, "calls": self.tape.calls}
        if workers := self.workers:
            record |= {"seed": workers.seed, "start": workers.start}
            if given is not None:
                record["now"] = workers.now if given == self.batches else workers.before
        return record


def generators_of(loader: Any) -> dict[str, backends.Stateful]:
    """They shuffle the epochs to come, and torchdata keeps only what shuffled this one."""
    owners = {"loader": loader}
    for number, sampler in enumerate(samplers_of(loader)):
        owners[f"sampler{number}"] = sampler
        if getattr(sampler, "sampler", None) is None:
            break
    return {
        name: generator
        for name, owner in owners.items()
        if (generator := backends.stateful(getattr(owner, "generator", None)))
    }


def own_generators(loader: Any) -> draws.Generators:
    """All that the dataset, the collator and the samplers hold. Workers begin with copies."""
    owners = {f"sampler{number}": sampler for number, sampler in enumerate(samplers_of(loader))}
    return draws.generators_in({"dataset": loader.dataset, "collate": loader.collate_fn} | owners)


class _Indices:
    """Stands in for the sampler in the loader's iterator."""

    def __init__(self, sampler: Any, follower: "Follower") -> None:
        self._sampler, self._follower = sampler, follower

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        follower = self._follower
        if not follower.current:  # the workers are to rest
            return iter(())
        return _IndexIterator(self._sampler, follower.current, follower.has_custom_sampler)


class _IndexIterator:
    def __init__(self, sampler: Any, this: Pass, is_custom: bool) -> None:
        self._pass, self._is_custom, self._calls = this, is_custom, 0
        self._indices = this.tape.call(0, functools.partial(iter, sampler))
        self._stateful = backends.stateful(self._indices)

    def __iter__(self) -> "_IndexIterator":
        return self

    def __next__(self) -> Any:
        self.catch_up()
        return self._take()

    def catch_up(self) -> None:
        try:
            while self._calls < self._pass.skipped:
                self._take()
        except StopIteration:
            raise too_short(self._pass.skipped) from None

    def _take(self) -> Any:
        self._calls += 1
        if self._pass.tapes_batches:
            return next(self._indices)
        return self._pass.tape.call(self._calls, self._indices.__next__, self._is_custom)

    def state_dict(self) -> Any:
        return self._stateful and self._stateful.get()

    def load_state_dict(self, state: Any) -> None:
        """With a mere count, torchdata would skip as many indices of another order."""
        if self._stateful and not (type(state) is dict and state.keys() == {"samples_yielded"}):
            self._stateful.set(state)
            self._calls = self._pass.skipped
            size = getattr(self._indices, "batch_size", 0)
            # After a short last batch, a sampler that has rewound itself would begin again.
            if size and type(state) is dict and state.get("samples_yielded", 0) % size:
                if next(self._indices, None) is not None:
                    self._stateful.set(state)
                self._indices = iter(())
        else:
            self.catch_up()


def too_short(batches: int) -> MismatchError:
    return MismatchError(
        f"the loader ends before batch {batches}, which the snapshot had reached. Give it the same "
        "data, or use a new location"
    )


@functools.cache
def _followed(kind: Any) -> type:
    class Followed(kind):  # type: ignore[misc]
        stillframe_pass: Any

        def __next__(self) -> Any:
            return self.stillframe_follower.next_batch(self, super().__next__)

        def _reset(self, loader: Any, *arguments: Any, **options: Any) -> None:
            """Persistent workers begin another pass."""
            workers = self.stillframe_pass.workers
            self.stillframe_pass = self.stillframe_follower.begin()
            self.stillframe_pass.workers = workers
            super()._reset(loader, *arguments, **options)
            workers.begin_again()

        if hasattr(kind, "state_dict"):

            def state_dict(self) -> Any:
                return super().state_dict() | self.stillframe_follower.additions(self)

    Followed.__name__ = kind.__name__
    return Followed


_followers: dict[int, "Follower"] = {}  # by the id of the loader, while that lives


@functools.cache
def _hook(kind: Any) -> None:
    """On the class, so that the loader can still be copied and pickled."""
    own = kind._get_iterator

    @functools.wraps(own)
    def get_iterator(loader: Any) -> Any:
        follower = _followers.get(id(loader))
        return follower.make(lambda: own(loader)) if follower else own(loader)

    kind._get_iterator = get_iterator


def is_held(loader: Any) -> bool:
    """Whether the program has the loader's iterator, which a `for` loop drops as it is left."""
    alone = SimpleNamespace(_iterator=object())
    return sys.getrefcount(loader._iterator) > sys.getrefcount(alone._iterator)


class Follower:
    _pass_kind = Pass

    @classmethod
    def of(cls, loader: Any) -> Any:
        """Follows it from now on."""
        if id(loader) not in _followers:
            bases = (kind for kind in type(loader).__mro__ if "_get_iterator" in vars(kind))
            _hook(next(kind for kind in bases if kind.__module__.startswith(_LIBRARIES)))
            _followers[id(loader)] = follower = cls(loader)
            weakref.finalize(loader, _followers.pop, id(loader))
            # A look at one batch has started workers, which report nothing.
            if has_workers(loader) and not is_held(loader) and not loader._iterator._shutdown:
                follower.rest({"seed": loader._iterator._base_seed})
        return _followers[id(loader)]

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader: Any = weakref.proxy(loader)
        self._reference = weakref.ref(loader)
        self.current: Any = None
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.tapes_batches = self.is_stream
        kinds = [type(sampler) for sampler in samplers_of(loader)]
        self.has_custom_sampler = not all(k.__module__.startswith(_LIBRARIES) for k in kinds)
        self.shape = shape_of(loader)
        named = {f"{name}.generator" for name in generators_of(loader)}
        # The generators that generators_of() does not know.
        self.others = {n: g for n, g in own_generators(loader).items() if n not in named}
        self._pending: _Start | None = None
        self._has_objected = False
        self._is_untried = self.has_custom_sampler and not self.is_stream

    # ---- Following ----

    @property
    def is_alive(self) -> bool:
        """The loop may put another loader in its place."""
        return self._reference() is not None

    def begin(self) -> Any:
        start, self._pending = self._pending or _Start(), None
        self.current = self._pass_kind(self._loader, start.record, start.skip)
        self.current.tapes_batches = self.tapes_batches and not self._loader.num_workers
        return self.current

    def make(self, create: Callable[[], Any]) -> Any:
        """`create` is the loader's own way to make an iterator, here with stand-ins."""
        saved, skipped, given, read, is_resting = self._pending or _Start()
        this = self.begin()
        if is_resting:
            self.current = None
        loader, own = self._loader, vars(self._loader)
        with ExitStack() as undoing:
            if is_resting or self._tapes_indices():
                name = "batch_sampler" if loader._auto_collation else "sampler"
                undoing.callback(own.__setitem__, name, own[name])
                own[name] = _Indices(own[name], self)
            if loader.num_workers:
                context = loader.multiprocessing_context
                undoing.callback(setattr, loader, "multiprocessing_context", context)
                this.workers = Workers(loader, saved, given - skipped)
                loader.multiprocessing_context = this.workers
            is_taped = self.is_stream and this.tapes_batches
            iterator = this.tape.call(0, create) if is_taped else create()
        if this.workers:
            this.workers.attach(iterator)
        if is_resting and not self._tapes_indices():
            iterator._index_sampler = loader._index_sampler
        if saved and isinstance(iterator._sampler_iter, _IndexIterator):
            iterator._sampler_iter.catch_up()
        iterator.__class__ = _followed(iterator.__class__)
        iterator.stillframe_follower, iterator.stillframe_pass = self, this
        try:
            for _ in range(read):
                next(iterator)
        except StopIteration:
            raise too_short(skipped + read) from None
        return iterator

    def _tapes_indices(self) -> bool:
        return not self.is_stream

    def next_batch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        this = iterator.stillframe_pass
        this.thread = threading.get_ident()
        try:
            batch = this.tape.call(this.batches + 1, fetch) if this.tapes_batches else fetch()
        except StopIteration:
            this.has_ended = True
            raise
        this.batches += 1
        if this.workers:
            this.workers.take(iterator._rcvd_idx)
        return batch

    def at_rest(self) -> dict[str, Any] | None:
        """For rest(): persistent workers as they will be when the next pass begins."""
        iterator = self._loader._iterator
        if not has_workers(self._loader) or not hasattr(iterator, "stillframe_pass"):
            return None
        workers = iterator.stillframe_pass.workers
        return {"seed": workers.seed, "now": workers.settled(iterator)}

    # ---- Resuming ----

    def load(
        self, record: Mapping[str, Any], *, skip: int = 0, given: int = 0, read: int = 0
    ) -> None:
        """Has the next iterator repeat a pass. It passes over `skip` batches, and reads `read`.

        The workers are as the record has them from batch `given` on. The caller sets the random
        state right, once the iterator is where it was.
        """
        if "seed" in record:
            self._loader._iterator = None
        self._pending = _Start(record, skip, given, read)

    def all_generators(self) -> draws.Generators:
        return draws.global_generators() | generators_of(self._loader) | self.others

    def rest(self, record: Mapping[str, Any]) -> None:
        """Starts persistent workers with nothing to do. It draws no numbers."""
        loader = self._loader
        self._pending = _Start(record, given=math.inf, rests=True)
        with draws.undone(self.all_generators()):
            loader._iterator = loader._get_iterator()
        loader._iterator._finished = True  # for torchdata

    # ---- Refusing ----

    def objections(self, path: str) -> list[str]:
        """Why it could not resume exactly, as far as that shows before it is used."""
        if not self._loader.num_workers or getattr(self._loader, "in_order", True):
            return []
        return [
            f"{path} has in_order=False, so a resume would lose or repeat the batches that were "
            "under way. Leave in_order out"
        ]

    def try_sampler(self, path: str) -> list[str]:
        """Once, and for a new run alone, since the trial moves a state that is hidden."""
        is_untried, self._is_untried = self._is_untried, False
        if not is_untried or self.current or self._loader._iterator is not None:
            return []
        samplers = list(samplers_of(self._loader))
        if not hides_state(samplers, self.all_generators(), self.shape["batch size"] or 1):
            return []
        return [
            f"the sampler of {path} gives another order each time from the same random numbers, so "
            "a resume would repeat some samples and miss others. Have it shuffle a copy of its "
            "indices, with the global generators, one that is its attribute, or the epoch that "
            "set_epoch() gives it"
        ]

    def note(self, path: str, extra: Any, is_step: bool) -> list[str]:
        """At each step() and save(). Returns, once, the objections that show only in use."""
        if not is_step or self._has_objected:
            return []
        reason = self._misuse(path)
        self._has_objected = bool(reason)
        return [reason] if reason else []

    def _misuse(self, path: str) -> str | None:
        thread = self.current and self.current.thread
        if thread in (None, threading.get_ident(), threading.main_thread().ident):
            return None
        return (
            f"another thread takes the batches of {path}, so a resume would lose those that it has "
            "fetched ahead. Loop over the loader itself, and leave prefetching to num_workers"
        )


def shape_of(loader: Any) -> dict[str, Any]:
    """All that gives a count of its batches a meaning."""
    samplers = list(samplers_of(loader))
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, *samplers))
    shape = {"batch size": next((size for size in sizes if type(size) is int), None)}
    if isinstance(loader.dataset, IterableDataset):
        return shape | {"number of workers": loader.num_workers}
    return shape | {
        "number of samples": length_of(loader.dataset),
        "number of batches": length_of(loader),
        "sampler": type(samplers[-1]).__name__,
    }
