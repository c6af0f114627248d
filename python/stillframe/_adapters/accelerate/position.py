"""The position of a loader that keeps none, as those of Accelerate and Trainer do not.

A pass is resumed by starting it again with the random numbers that it started with, and passing
over the batches that it had given.
"""

import re
import zlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset

from stillframe._adapters.accelerate.internals import require
from stillframe._arrays import backends
from stillframe._arrays.torch.loaders import draws
from stillframe._arrays.torch.loaders.facts import (
    change_in,
    has_workers,
    length_of,
    start_workers,
    stop_workers,
)
from stillframe._arrays.torch.loaders.passes import too_short
from stillframe._arrays.torch.loaders.position import follower_of, resting_workers, resume_workers
from stillframe._binding.errors import UsageError, warn
from stillframe._core import random_state
from stillframe._tree.json_text import Rendered
from stillframe._tree.matching import child

_SAMPLED_ITEMS = 1024  # of each tensor in a batch, for its fingerprint
_MAX_DEPTH = 8
_IN_ORDER = re.compile(r"(dataset|sampler\d+)\.generator")


@dataclass
class Pass:
    """One iteration over the loader."""

    random: Any  # the global random state at its start
    order: Any  # the loader's own at its start
    batches: int = 0
    first: int | None = None  # the fingerprint of its first batch
    # Before the latest batch was asked for. Accelerate loads one ahead, with those numbers.
    latest_random: Any = None
    record: Any = None  # what the sampler and the workers have drawn


def _fingerprint(batch: Any, found: int = 0, depth: int = 0) -> int:
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided and not batch.is_nested:
        batch = repr(batch.flatten()[:: batch.numel() // _SAMPLED_ITEMS + 1].tolist())
    if isinstance(batch, (str, int, float)):
        return zlib.crc32(ascii(batch).encode(), found)
    if isinstance(batch, (Mapping, list, tuple)) and depth < _MAX_DEPTH:
        # The order of a dict's keys may come from a set, and so differ by process.
        keys = sorted(batch, key=str) if isinstance(batch, Mapping) else range(len(batch))
        for key in keys:
            found = _fingerprint(batch[key], found, depth + 1)
    return found


def _parts(owner: Any, path: str = "loader", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The loader and all that may have a say in its order."""
    yield path, owner
    for name in ("dataset", "sampler", "batch_sampler") if depth < _MAX_DEPTH else ():
        if (part := getattr(owner, name, None)) is not None:
            yield from _parts(part, f"{path}.{name}", depth + 1)


class Position:
    """Follows every iteration over `loader` from now on."""

    def __init__(self, loader: Any) -> None:
        if hasattr(getattr(loader, "base_dataloader", loader), "state_dict"):
            raise UsageError(
                "this loader has a state of its own, and stillframe keeps the position itself. Use "
                "a plain DataLoader, and leave use_stateful_dataloader off"
            )
        if isinstance(loader, DataLoaderShard):
            require("accelerate", loader, ("iteration", "set_epoch", "end", "base_dataloader"))
        self.current: Pass | None = None
        self.finished: Pass | None = None  # the latest that ran out
        self.is_pending = False  # whether the next iteration continues `current`
        self.length = self.saved_length = length_of(loader)
        self._saved_order: Any = None
        self._start: Any = None
        self._start_texts: dict[str, Rendered] = {}
        self._loader = loader
        self._follower = follower_of(getattr(loader, "base_dataloader", loader))
        self._shape = self._saved_shape = self._follower.shape if self._follower else {}
        others = self._follower.others if self._follower else {}
        # The order has those that are called `generator` already.
        self._others = {n: g for n, g in others.items() if not _IN_ORDER.fullmatch(n)}
        self._kind: Any = getattr(type(loader), "_stillframe_kind", type(loader))
        followed = {"__iter__": lambda _: self._iterate(), "_stillframe_kind": self._kind}
        try:
            # Accelerate's loaders hide __class__ behind a property.
            vars(object)["__class__"].__set__(
                loader, type(self._kind.__name__, (self._kind,), followed)
            )
        except TypeError:
            raise UsageError(
                f"the loader is a {self._kind.__name__}, whose position cannot be followed. Use a "
                "DataLoader"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        current = self.current and vars(self.current) | {
            "random": self._rendered(self.current.random),
            "latest_random": self._rendered(self.current.latest_random or {}),
        }
        return {
            "length": self.length,
            "shape": self._shape,
            "order": self._order(),
            "pass": current,
            "workers": None if current else resting_workers(self._loader),
        }

    @staticmethod
    def stillframe_is_within_epoch(saved: Any) -> bool:
        """Asked when the ranks have changed. The adapter compares known lengths by itself."""
        return bool(child(saved, "pass")) and child(saved, "length") is None

    @property
    def change(self) -> str | None:
        """How the loader differs from that of the pass which is to be continued."""
        return change_in(self._shape, self._saved_shape) if self.is_pending else None

    def _rendered(self, random: dict[str, Any]) -> dict[str, Rendered]:
        """Most generators stay as they were when the pass began, and their states are long."""
        assert self.current
        start = self.current.random
        if self._start is not start:
            self._start, self._start_texts = start, {n: Rendered(part) for n, part in start.items()}
        return {
            name: self._start_texts[name] if part == start.get(name) else Rendered(part)
            for name, part in random.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved_length = state["length"]
        self._saved_order, self._saved_shape = state["order"], state.get("shape")
        resume_workers(self._loader, state.get("workers"))
        self._set_order(self._saved_order)
        self.current = state["pass"] and Pass(**state["pass"])
        self.is_pending = bool(self.current)

    def continue_at(self, epoch: int, batches: int) -> None:
        """For a position that is known only as a count."""
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)
        random = random_state.state()
        self.current, self.is_pending = Pass(random, self._order(), batches, None, random), True

    def mark(self) -> Pass | None:
        return self.current and replace(self.current)

    def go_back_to(self, mark: Pass | None) -> None:
        """Has the next iteration continue a pass that was broken off."""
        self.saved_length, self._saved_order = self.length, self._order()
        self._saved_shape = self._shape
        self.current, self.is_pending = mark, bool(mark)

    def end_pass(self) -> None:
        self.current, self.is_pending = None, False

    def _order(self) -> dict[str, Any]:
        """With no tensors, whose coming and going would have each snapshot planned anew."""
        generators, seeds = {}, {}
        for path, part in _parts(self._loader):
            if generator := backends.stateful(getattr(part, "generator", None)):
                state = generator.get()
                generators[path] = state.numpy().tobytes() if torch.is_tensor(state) else state
            if type(seed := getattr(part, "initial_seed", None)) is int:
                seeds[path] = seed
        return {
            "generators": generators,
            "others": draws.texts(self._others),
            "seeds": seeds,
            "epoch": getattr(self._loader, "iteration", None),
            "workers": has_workers(self._loader),
        }

    def _set_order(self, order: dict[str, Any]) -> None:
        if order["workers"]:
            start_workers(self._loader)
        if order["epoch"] is not None:
            self._loader.set_epoch(order["epoch"])
        draws.write(self._others, order.get("others", {}))
        for path, part in _parts(self._loader):
            generator = backends.stateful(getattr(part, "generator", None))
            if generator and (state := order["generators"].get(path)):
                is_torchs = isinstance(state, bytes)
                generator.set(torch.tensor(list(state), dtype=torch.uint8) if is_torchs else state)
            if path in order["seeds"]:
                part.initial_seed = order["seeds"][path]

    def _iterate(self) -> Generator[Any, None, None]:
        if self.current and self.is_pending:
            this, self.is_pending = self.current, False
            batches = self._resume(this)
        else:
            this = self.current = Pass(random_state.state(), self._order())
            batches = self._kind.__iter__(self._loader)
        try:
            random, inner = random_state.state() if this.batches else this.random, None
            for batch in batches:
                if not this.batches:
                    this.first = _fingerprint(batch)
                this.batches, this.latest_random = this.batches + 1, random
                if inner := inner or (self._follower and self._follower.current):
                    given = this.batches if self._can_skip_indices() else None
                    this.record = inner.record(given=given)
                yield batch
                random = random_state.state()
            self.finished = this
        finally:
            if self.current is this:
                self.current = None

    def _resume(self, this: Pass) -> Iterator[Any]:
        """The loader's iterator at the next batch. It draws no numbers."""
        random = random_state.state()
        try:
            batches, given = self._restart(this, 0, 0), 1
            first = _fingerprint(next(batches))
            if this.first not in (None, first):
                warn(
                    "the resumed epoch starts with another batch than it did before, so some "
                    "samples may repeat and others be missed. Keep the dataset as it was, and "
                    "shuffle with the global generators or a sampler's `generator`"
                )
            if self._can_skip_indices():
                del batches
                getattr(self._loader, "end", lambda: None)()
                # Two are still loaded, so that the second draws the numbers that it did before.
                given = max(this.batches - 2, 0)
                # Workers take turns, and each must get the batches that it would have had.
                given -= given % max(self._loader.num_workers, 1)
                batches = self._restart(this, given, this.batches)
            for number in range(given + 1, this.batches + 1):
                if number == this.batches and number > 1:
                    random_state.set_state(this.latest_random)
                next(batches)
        except StopIteration:
            raise too_short(this.batches) from None
        if self._saved_order:
            self._set_order(self._saved_order)
        random_state.set_state(random)
        return batches

    def _restart(self, this: Pass, skipped: int, given: int) -> Iterator[Any]:
        if has_workers(self._loader) and not this.order["workers"]:
            stop_workers(self._loader)
        self._set_order(this.order)
        random_state.set_state(this.random)
        if self._follower:
            record: Any = (this.record or {}) | ({} if given else {"now": {}})
            self._follower.load(record, skip=skipped, given=given)
        batches: Iterator[Any] = self._kind.__iter__(self._loader)
        return batches

    def _can_skip_indices(self) -> bool:
        """Any other loader has to load what it passes over."""
        return (
            self._kind in (DataLoader, DataLoaderShard)
            and not isinstance(self._loader.dataset, IterableDataset)
            and self._loader.batch_sampler is not None
        )
