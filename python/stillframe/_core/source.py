"""What a Checkpointer snapshots and restores: a state, and all that is known about it.

An adapter whose framework keeps the state in its own way derives a source, and overrides
describe(), plan_restore() or record_script(). The Checkpointer's checks apply to it all the same.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import is_
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import UsageError, warn
from stillframe._core import random_state
from stillframe._core.capture import Capture
from stillframe._core.last_step import LastStep
from stillframe._core.origin import Origin
from stillframe._core.outlines import Outlines
from stillframe._core.preflight import check_state, check_wrappers, copied_states
from stillframe._core.pretrained import Pretrained, fit_imported
from stillframe._core.reader import Reading
from stillframe._core.resharding import fit_to_rank
from stillframe._core.restore import Restore
from stillframe._core.tokenizers import WithoutTokenizers, is_tokenizer, tokenizers_in
from stillframe._tree.encode import Encoder, dry_run_of


class StateSource:
    stores_last_step = True  # False if the adapter knows its last step, and saves that itself
    checks_positions = True  # False if the adapter compares the data positions itself
    announces_start = True
    starts_from = "step 0, with the state as the script built it"
    tokenizer: Any = None  # the framework's own, which goes with the model's files

    def __init__(self, state: Mapping[str, Any], origin: Origin | None = None) -> None:
        self.state, self.origin = state, origin
        self._with_tokenizers = state if tokenizers_in(state) else {}
        if self._with_tokenizers:
            self.state = WithoutTokenizers(state)
        self._pretrained = Pretrained()
        self.extra: Any = {}
        self.script: Any = None  # the record of how the script built the state
        self.outlines = Outlines()
        self.last_step = LastStep(self.outlines)
        self.random: Any = None  # a random state to store in place of the present one
        self.is_open = self.resumed = self.is_from_origin = False
        self.prepared = False  # whether a step or a snapshot has described the state
        self._loaders: dict[str, Any] = {}  # the follower of each loader, by its path

    def open(self, location: bytes) -> None:
        """Refuses a state that could not be stored or restored, and starts to follow it."""
        if training := backends.training_in_use():
            self.state = training.with_engines_opened(self.state)
        dry_run, self.is_open = check_state(self.state), True
        self.has_optimizer = bool(dry_run.optimizers)  # If so, its steps will fence.
        self._inexact, self._copies = dry_run.inexact, copied_states(self.state)
        LastStep.warm_up(self.state)
        if training:
            self._loaders = training.follow_loaders(dry_run)
            self.script = training.Script(location, self.outlines)
            self.record_script(dry_run)

    def close(self) -> None:
        self.state, self._copies, self.script, self.is_open = {}, {}, None, False
        self._with_tokenizers, self._pretrained = {}, Pretrained()
        self.outlines.known.clear()
        self.last_step.forget()

    def record_script(self, dry_run: Encoder | None = None) -> None:
        """Notes how the script has built the state, at the start and before each restore."""
        self.script.look_at_state(self.state, dry_run or dry_run_of(self.state))

    def describe(self, encoder: Encoder, capture: Capture) -> dict[str, Any]:
        """The tree that a snapshot stores."""
        return dict(self.state)

    def records(self, encoder: Encoder, rank: int) -> dict[str, Any]:
        """What a snapshot stores beside the tree. One rank describes the models for all."""
        records: dict[str, Any] = self.script.describe(encoder) if self.script else {}
        if rank != 0:
            return records
        tokenizers = tokenizers_in(self._with_tokenizers)
        if is_tokenizer(self.tokenizer):
            tokenizers["processing_class"] = self.tokenizer
        return records | self._pretrained.describe(encoder, self.state, tokenizers)

    def plan_restore(self, reading: Reading, skip: list[str]) -> Restore:
        """Says where the snapshot's values go, or raises. It must change nothing yet."""
        skip = skip + fit_imported(reading, self.state)
        fit_to_rank(reading, self.state, skip, positions=self.checks_positions)
        return Restore(reading, dict(self.state), skip, self.script)

    def plan_start(self, reading: Reading, origin: Origin) -> Restore:
        """The same for the snapshot of another run, which a new one starts from."""
        if origin.keys is None:
            return self.plan_restore(reading, origin.skip)
        entries = {key: self.state[key] for key in origin.keys}
        skip = origin.skip + fit_imported(reading, entries)
        fit_to_rank(reading, entries, skip)
        return Restore(reading, entries, skip, self.script, resumes=False)

    def note_changes(self, is_step: bool) -> None:
        """Follows what training has done to the state. Each step and save calls it first."""
        if not self.prepared:
            check_wrappers(self.state)  # One may have been made since the start.
            if self.script:
                self.script.settle()
        if self._copies and (is_step or self.prepared):  # A first save() may store a loaded file.
            self._find_stale_copies()
        if self.script:
            self.script.notice(self.state)
        if not all(follower.is_alive for follower in self._loaders.values()):
            self._loaders = backends.training().follow_loaders(dry_run_of(self.state))
        for path, follower in self._loaders.items():
            self._inexact += follower.note(path, self.extra, is_step)
        self.check_exactness()

    def _find_stale_copies(self) -> None:
        """An optimizer's state_dict() is a copy, which is of use only if the loop renews it."""
        before, self._copies = self._copies, {}
        self._inexact += [
            f"{path} is the result of a state_dict() from before training, so snapshots would not "
            "follow the object that it came from. Put that object itself in the state"
            for path, now in copied_states(self.state).items()
            if path in before and all(map(is_, now, before[path]))
        ]

    def check_exactness(self, *reasons: str) -> None:
        """A new run that could not resume exactly is refused. One that exists must go on."""
        self._inexact += reasons
        for path, follower in () if self.resumed else self._loaders.items():
            self._inexact += follower.try_sampler(path)
        if self._inexact and not self.resumed and not self.prepared:
            raise UsageError(self._inexact[0])
        while self._inexact:
            warn(f"this run may not resume exactly: {self._inexact.pop(0)}")

    def note_step(self, n: int, entries: Mapping[str, Any], random: Any = None) -> None:
        if n != self.last_step.step:
            self.last_step.note(n, entries, self.extra, random or random_state.capture())

    @contextmanager
    def as_at_last_step(self) -> Iterator[None]:
        """A snapshot taken within this block stores what note_step() saw."""
        live = self.state, self.extra
        with self.last_step.as_it_was(*live) as noted:
            (self.state, self.extra), self.random = noted, self.last_step.random()
            try:
                yield
            finally:
                (self.state, self.extra), self.random = live, None
