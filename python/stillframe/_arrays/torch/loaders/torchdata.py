"""Adds to the state of torchdata's iterator what that leaves out, and resumes from both."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from stillframe._arrays import backends
from stillframe._arrays.torch.loaders import draws, streams
from stillframe._arrays.torch.loaders.facts import samplers_of
from stillframe._arrays.torch.loaders.passes import Follower, Pass, is_held

_PASS = "stillframe_pass"  # the key, beside the iterator's own
FINISHED = "_iterator_finished"
_ORDERLY = (BatchSampler, DistributedSampler, SequentialSampler)  # they draw nothing


class _Pass(Pass):
    is_over: bool | None = None  # whether a resume begins a new pass, if `extra` has told
    knows_epoch = False
    is_spent = False  # whether it was resumed at its very end
    at_snapshot: dict[str, str] | None = None  # the workers' states at torchdata's own
    shuffle: dict[str, str] | None = None  # the states that the next batch is to be made with


def _workers_in(position: Mapping[str, Any]) -> list[Any]:
    snapshot = position.get("_snapshot")
    return list(snapshot["_worker_snapshots"].values()) if snapshot else [position]


class StatefulFollower(Follower):
    _pass_kind = _Pass

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.generators: dict[str, str] = {}  # as restored, whatever the loop then seeds them with
        self._epoch: int | None = -1  # of the current pass, as `extra` counts
        self._early_batches = getattr(loader._iterator, "_num_yielded", 0)
        kinds = {type(sampler) for sampler in samplers_of(loader)} - set(_ORDERLY)
        # PyTorch's BatchSampler hides the state of the sampler in it.
        keeps_order = type(loader._index_sampler) is not BatchSampler and all(
            kind.__module__.startswith("torchdata.") for kind in kinds
        )
        self._forgets_order = bool(kinds) and not (
            keeps_order or self.is_stream or backends.stateful(loader._index_sampler)
        )
        self._is_untried &= not any(map(backends.stateful, samplers_of(loader)))

    def _tapes_indices(self) -> bool:
        return self._forgets_order

    def counts_batches(self, position: Mapping[str, Any]) -> bool:
        """Whether it is a count. A stream's own state holds with any batch size."""
        return not self.is_stream or not any(map(streams.has_state, _workers_in(position)))

    # ---- Saving ----

    def begin(self) -> Any:
        if not self._pending and self._epoch is not None:
            self._epoch += 1
        return super().begin()

    def next_batch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        this = iterator.stillframe_pass
        this.is_over = None
        if this.is_spent:
            iterator._finished = True
            raise StopIteration
        if this.shuffle:
            states, this.shuffle = this.shuffle, None
            generators = {name: this.tape.generators[name] for name in states}
            with draws.undone(generators):
                draws.write(generators, states)
                return self.next_batch(iterator, fetch)
        if this.workers and this.at_snapshot is None:
            this.at_snapshot = this.workers.now
        batch = super().next_batch(iterator, fetch)
        if this.workers and iterator._snapshot["_snapshot_step"] == iterator._num_yielded:
            this.at_snapshot = this.workers.now
        if this.tapes_batches and this.batches == 1:
            fetcher = iterator._dataset_fetcher
            this.tapes_batches = not any(
                map(backends.stateful, (fetcher.dataset, fetcher.dataset_iter))
            )
        return batch

    def additions(self, iterator: Any) -> dict[str, Any]:
        this = iterator.stillframe_pass
        record = this.record(given=this.batches)
        if this.at_snapshot is not None:
            record["now"] = this.at_snapshot
        if self.others:
            record["generators"] = draws.texts(self.others)
        record |= {"batches": this.batches, "ended": this.has_ended, "epoch": self._epoch}
        return {_PASS: record} | ({} if this.is_over is None else {FINISHED: this.is_over})

    def note(self, path: str, extra: Any, is_step: bool) -> list[str]:
        """The loader cannot tell the end of an epoch from that of the job. The epoch can."""
        this, epoch = self.current, extra.get("epoch") if type(extra) is dict else None
        if this and type(epoch) is int and self._loader._iterator is not None:
            if this.has_ended:
                # A loop that reads ahead meets the end before its last step.
                is_same = this.knows_epoch and epoch == self._epoch
                this.is_over = False if is_same and (is_step or this.is_over is False) else None
            elif is_held(self._loader):
                self._epoch, this.knows_epoch, this.is_over = epoch, True, None
            else:
                this.is_over = True if self._epoch is not None and epoch > self._epoch else None
        return super().note(path, extra, is_step)

    def _misuse(self, path: str) -> str | None:
        iterator = self._loader._iterator
        if (
            not hasattr(iterator, "stillframe_pass")
            and getattr(iterator, "_num_yielded", 0) not in (0, self._early_batches)
            and (self._forgets_order or self.is_stream or self._loader.num_workers)
        ):
            return (
                f"the iterator of {path} is older than the Checkpointer, so the random numbers "
                "that it began with are unknown. Call iter() after restore()"
            )
        return super()._misuse(path)

    # ---- Resuming ----

    def make(self, create: Callable[[], Any]) -> Any:
        """One that resumes draws no numbers, as the undisturbed run makes no iterator here."""
        loader, position = self._loader, self._loader.next_iter_state
        if not position:
            return super().make(create)
        record = position.get(_PASS, {})
        generators = self.all_generators()
        self._epoch = record.get("epoch")
        with draws.undone(generators):
            draws.write(self.others if loader.num_workers else {}, record.get("generators", {}))
            try:
                if record and self.is_stream and self.counts_batches(position):
                    iterator = self._read_again(create, position, record)
                else:
                    iterator = self._load(create, position, record)
            except BaseException:
                loader.next_iter_state = position
                raise
        if record:
            draws.write(generators, record.get("generators", {}) | self.generators)
        self.generators = {}
        this, iterator._finished = iterator.stillframe_pass, position[FINISHED]
        this.has_ended = this.is_spent = position[FINISHED] or record.get("ended", False)
        this.knows_epoch, this.thread = not position[FINISHED], None
        return iterator

    def _read_again(self, create: Callable[[], Any], position: Any, record: Any) -> Any:
        """torchdata would read a stream without a state again too, but with other numbers."""
        loader = self._loader
        loader.next_iter_state = None
        # Only persistent workers keep anything of a pass that is over.
        is_needed = not position[FINISHED] or loader.persistent_workers
        self.load(record | {"now": {}}, read=record["batches"] if is_needed else 0)
        return super().make(create)

    def _load(self, create: Callable[[], Any], position: Any, record: Any) -> Any:
        loader, snapshot = self._loader, position.get("_snapshot")
        main = snapshot["_main_snapshot"] if snapshot else position
        skipped, read = main["_sampler_iter_yielded"], position.get("_steps_since_snapshot", 0)
        if self.is_stream:
            skipped = snapshot["_snapshot_step"] if snapshot else position["_num_yielded"]
        if snapshot:
            # They are read here, where the workers' states are heeded.
            loader.next_iter_state = position | {"_steps_since_snapshot": 0}
        self.load(record, skip=skipped, given=skipped, read=read)
        iterator = super().make(create)
        this = iterator.stillframe_pass
        if this.tapes_batches and skipped and not self.counts_batches(position):
            this.tapes_batches, fetcher = False, iterator._dataset_fetcher
            first = draws.under(1, this.tape.notes)
            if first and not (position[FINISHED] or fetcher.ended):
                state = streams.dataset_state(fetcher, position)
                again = streams.shuffles_with(fetcher, state, this.tape.generators)
                this.shuffle = {name: first[name] for name in again & first.keys()}
        return iterator
