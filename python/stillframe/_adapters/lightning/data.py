"""The position in the training data, which Lightning keeps only in part.

A loader with a state is given that state. Any other is started with the random numbers that
started its pass, and read up to the same batch.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from stillframe._adapters.lightning.internals import Internals, Patches, require
from stillframe._adapters.lightning.loader_setup import LoaderSetup
from stillframe._arrays import backends
from stillframe._arrays.torch.loaders import draws
from stillframe._arrays.torch.loaders.facts import (
    change_in,
    has_workers,
    iterator_of,
    length_of,
    start_workers,
)
from stillframe._arrays.torch.loaders.passes import generators_of
from stillframe._arrays.torch.loaders.position import (
    follower_of,
    is_stateful_loader,
    load_position,
    resting_workers,
    resume_workers,
)
from stillframe._arrays.torch.loaders.torchdata import FINISHED
from stillframe._binding.errors import MismatchError, UsageError, warn
from stillframe._core import random_state
from stillframe._tree.json_text import Rendered

_MANY_BATCHES = 100


class DataPosition:
    def __init__(self, trainer: Any, check_exactness: Callable[..., None]) -> None:
        self._trainer, self._internals = trainer, Internals(trainer)
        self._start: dict[str, Any] = {}  # how this epoch's iterator came about
        self._followers: list[Any] = []  # None for a loader of another kind
        self._shapes: list[dict[str, Any]] = []
        self._training, self._validating = LoaderSetup(trainer), LoaderSetup(trainer)
        self._objections: set[str] = set()
        self._check_exactness = check_exactness

    @property
    def _loaders(self) -> list[Any]:
        loaders: list[Any] = self._internals.loader.flattened
        return loaders

    @property
    def _validation(self) -> list[Any]:
        return getattr(self._internals.val_loader, "flattened", [])

    @property
    def _stateful(self) -> bool:
        return all(map(backends.stateful, self._loaders))

    @property
    def _batches_done(self) -> int:
        done: int = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        return done

    def _generators(self) -> list[backends.Stateful]:
        loaders = [loader for loader in self._loaders if isinstance(loader, DataLoader)]
        return [g for loader in loaders for g in generators_of(loader).values()]

    def _set_generators(self, states: list[Any]) -> None:
        generators = self._generators()
        if len(generators) != len(states):
            raise MismatchError(
                "the training loader differs from the snapshot's in shuffle= or generator=. Build "
                "it as it was, or use a new location"
            )
        for generator, state in zip(generators, states, strict=True):
            generator.set(state)

    def _draws(self) -> dict[str, Any]:
        """All that a loader may shuffle with."""
        generators = [generator.get() for generator in self._generators()]
        return {"global": Rendered(random_state.state()), "generators": generators}

    def _set_draws(self, saved: dict[str, Any]) -> dict[str, Any]:
        random_state.set_state(saved["global"])
        self._set_generators(saved["generators"])
        return self._draws()

    # ---- Saving ----

    def set_up_training(self, set_up: Callable[[], None], is_resuming: bool) -> None:
        """A reload that is due waits until the run is back in its place."""
        fit = self._internals
        if self._training.saved:
            fit.loader = None
        if fit.loader is None or (fit.should_reload and not is_resuming):
            self._training.call(set_up)
        elif not self._followers:  # A setup() has had them made, before they could be followed.
            self.note_new_loaders(not is_resuming)
            random = random_state.state()
            fit.loader.reset()
            iter(fit.fetcher)
            random_state.set_state(random)

    def note_new_loaders(self, is_new_run: bool) -> None:
        """Just before Lightning makes their first iterator."""
        self._training.note()
        self._internals.check_loader()
        if not self._stateful and any(map(backends.stateful, self._loaders)):
            raise UsageError(
                "some training loaders have a state and some have none, so their position cannot "
                "be restored. Make each a StatefulDataLoader, from torchdata.stateful_dataloader"
            )
        self._followers, self._shapes = list(map(follower_of, self._loaders)), []
        for follower in filter(None, self._followers):
            # Lightning reads a batch ahead if there is no length, and that one is made again.
            follower.tapes_batches |= not self._stateful and None in map(length_of, self._loaders)
            reasons = set(follower.objections("the training loader")) - self._objections
            if is_new_run:
                reasons.update(follower.try_sampler("the training loader"))
            self._objections |= reasons
            self._check_exactness(*reasons)
        self._start = {"first": True, "iter": self._draws()}

    def set_up_validation(self, set_up: Callable[[], None], is_resuming: bool) -> None:
        """Persistent workers must be followed before they start."""
        fit = self._internals
        if fit.val_loader is None or (fit.val_should_reload and not is_resuming):
            self._validating.call(set_up)
        for loader in self._validation:
            resting_workers(loader)

    def start_epoch(self, start: Callable[[], None]) -> None:
        """`start` makes a new iterator, unless the first is still unused."""
        drawn, iterator = self._draws(), self._internals.iterator
        start()
        if self._internals.iterator is not iterator:
            self._start = {"first": False, "iter": drawn}
        self._start |= {"fetch": self._draws(), "batch": self._batches_done}

    def get(self, in_epoch: bool) -> dict[str, Any]:
        position = {
            "shape": self._shape(),
            "generators": [generator.get() for generator in self._generators()],
            "reloaded": self._internals.reload_epoch,
            "made": [self._training.record, self._validating.record],
            "validation": [
                resting_workers(loader) or has_workers(loader) for loader in self._validation
            ],
            "loaders": self._loader_shapes(),
            "others": [draws.texts(f.others) if f else {} for f in self._followers],
        }
        fetcher = self._internals.fetcher
        if in_epoch:
            position["cycled"] = list(getattr(self._internals, "cycled", ()))
        if in_epoch and self._stateful:
            # Lightning reads one batch ahead in a loader that has no length.
            position["ahead"] = fetcher.batches
        elif in_epoch and self._are_followed():
            position["passes"] = [
                this.record()
                | {"read": this.batches, "ended": this.has_ended}
                | ({"read": this.batches - 1} if fetcher.batches and not this.has_ended else {})
                for this in (follower.current for follower in self._followers)
            ]
        elif in_epoch:
            position["start"] = self._start
        elif not self._stateful:
            position["workers"] = list(map(resting_workers, self._loaders))
        return position

    def _are_followed(self) -> bool:
        """A subclass's own __iter__ may give other batches than its DataLoader does."""
        return all(
            follower and follower.current and type(loader).__iter__ is DataLoader.__iter__
            for loader, follower in zip(self._loaders, self._followers, strict=True)
        )

    def _shape(self) -> dict[str, Any]:
        return {
            "ranks": self._trainer.world_size,
            "batches": self._trainer.num_training_batches,
            "loaders with a state": len(self._loaders) * self._stateful,
            # A stream has no number of batches that would show it. A state counts for itself.
            "samples in a batch": [
                None if self._stateful else getattr(loader, "batch_size", None)
                for loader in self._loaders
            ],
        }

    def _loader_shapes(self) -> list[dict[str, Any]]:
        """Once they have iterators, whose state shows whether a stream has one."""
        self._shapes = self._shapes or list(map(self._shape_of, self._loaders, self._followers))
        return self._shapes

    def _shape_of(self, loader: Any, follower: Any) -> dict[str, Any]:
        if not follower or not self._stateful:
            return follower.shape if follower else {}
        is_count = not follower.is_stream or follower.counts_batches(
            iterator_of(loader).state_dict()
        )
        return (follower.shape if is_count else {}) | {"number of workers": loader.num_workers}

    # ---- Restoring ----

    def make_as_before(self, position: dict[str, Any]) -> None:
        self._training.saved, self._validating.saved = position.get("made", (None, None))

    def fits(self, position: dict[str, Any], in_epoch: bool) -> bool:
        changes = [
            f"{position['shape'][name]} {name} then and {number} now"
            for name, number in self._shape().items()
            if position["shape"][name] != number
        ]
        if not changes and (in_epoch or self._stateful):
            shapes = zip(self._loader_shapes(), position.get("loaders", ()), strict=False)
            changes = [f"a loader that {text}" for pair in shapes if (text := change_in(*pair))]
        if changes and self._trainer.is_global_zero:
            outcome = "this epoch starts over" if in_epoch else "the loaders start afresh"
            warn(f"the training data has changed, with {', '.join(changes)}. So {outcome}")
        return not changes

    def set_between_epochs(self, position: dict[str, Any], states: list[Any]) -> None:
        for loader, state in zip(self._loaders, states, strict=False):
            if is_stateful_loader(type(loader)):
                # Lightning counts the batches, so the loader never learns that it has ended.
                load_position(loader, state | {FINISHED: True})
                continue
            loader.load_state_dict(state)
            iterator = iter(loader)
            if length_of(loader) == self._batches_done:
                next(iterator, None)
        for loader, workers in zip(self._loaders, position.get("workers", ()), strict=False):
            resume_workers(loader, workers)
        self._set_the_rest(position)

    def set_in_epoch(self, position: dict[str, Any], states: list[Any]) -> None:
        """Once the samplers know the epoch."""
        fetcher = self._internals.fetcher
        require(fetcher, "fetched", "batches")
        self._set_others(position)  # Workers begin with copies of them.
        if self._stateful:
            self._load(states, position["ahead"])
        elif "passes" in position:
            self._read_again(position["passes"])
        else:
            self._replay(position["start"])
        if position.get("cycled"):
            self._internals.cycled = position["cycled"]
        fetcher.fetched = 0  # Lightning adds the batches that are done
        self._set_the_rest(position)

    def _load(self, states: list[Any], ahead: list[Any]) -> None:
        self._internals.loader.reset()
        for loader, state in zip(self._loaders, states, strict=True):
            if is_stateful_loader(type(loader)):
                load_position(loader, state)
            else:
                loader.load_state_dict(state)
        fetcher = self._internals.fetcher
        with Patches() as patches:
            if ahead:
                patches.set(fetcher, "prefetch_batches", 0)
            iter(fetcher)
        if ahead:
            fetcher.batches += ahead

    def _read_again(self, passes: list[Any]) -> None:
        """Each in its own pass, since a shorter loader may have begun another."""
        if len(passes) != len(self._followers) or not all(self._followers):
            raise MismatchError(
                f"the snapshot has the positions of {len(passes)} DataLoaders, and the training "
                "loaders are others. Build them as they were, or use a new location"
            )
        self._warn_of_reading(max(record["read"] for record in passes))
        self._internals.loader.reset()
        for follower, record in zip(self._followers, passes, strict=True):
            follower.load(record, read=record["read"])
        iter(self._internals.fetcher)
        iterators = self._internals.iterator.iterators
        for iterator, record in zip(iterators, passes, strict=True):
            if record["ended"]:
                next(iterator, None)

    def _warn_of_reading(self, count: int) -> None:
        if count >= _MANY_BATCHES and self._trainer.is_global_zero:
            warn(
                f"reading {count} batches again, to find the position in this epoch. A "
                "StatefulDataLoader, from torchdata.stateful_dataloader, would go straight there"
            )

    def _replay(self, start: dict[str, Any]) -> None:
        """The whole epoch, for loaders whose passes are not known."""
        fetcher, count = self._internals.fetcher, self._batches_done - start["batch"]
        self._warn_of_reading(count)
        lengths = {length for length in map(length_of, self._loaders) if length is not None}
        if len(lengths) > 1 and count >= min(lengths):
            warn(
                "a training loader has run out in this epoch and started again, perhaps in another "
                "order than before. A StatefulDataLoader would keep its order"
            )
        if start["first"]:
            self._internals.loader.reset()
        self._start = start | {"iter": self._set_draws(start["iter"])}
        iter(fetcher)
        self._start["fetch"] = self._set_draws(start["fetch"])
        for done in range(count):
            if next(fetcher, None) is None:
                raise MismatchError(
                    f"the training loader ended after {done} batches, and the snapshot had read "
                    f"{count}. Build it as it was, or use a new location"
                )

    def _set_others(self, position: dict[str, Any]) -> None:
        for follower, states in zip(self._followers, position.get("others", ()), strict=False):
            draws.write(follower.others if follower else {}, states)

    def _set_the_rest(self, position: dict[str, Any]) -> None:
        self._set_generators(position["generators"])
        self._set_others(position)
        self._internals.reload_epoch = position["reloaded"]
        if not position["validation"] or not self._trainer.enable_validation:
            return
        # Setting validation up draws random numbers, once in a run.
        self._trainer.validating = True
        self._trainer.fit_loop.epoch_loop.val_loop.setup_data()
        self._trainer.training = True
        for loader, workers in zip(self._validation, position["validation"], strict=False):
            if isinstance(workers, dict):
                resume_workers(loader, workers)
            elif workers:
                start_workers(loader)
