"""DCP's StorageWriter and AsyncStager, on a Checkpointer.

The snapshot is taken whole, on the thread that called DCP, since that takes the ranks' agreement.
So async_save()'s thread gets only a receipt to save, and waits for the snapshot in its place.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter
from torch.futures import Future

from stillframe._adapters.dcp import flat_names
from stillframe._adapters.dcp.internals import in_process
from stillframe._adapters.dcp.owners import Owners
from stillframe._adapters.dcp.untrained import untrained
from stillframe._arrays import backends
from stillframe._arrays.torch.dtensor import is_dtensor
from stillframe._arrays.torch.team import place_in_job
from stillframe._binding import arguments, native
from stillframe._binding.errors import DamagedError, Error, UsageError, unstorable, warn
from stillframe._binding.pending import Pending
from stillframe._binding.table import TRAINED
from stillframe._core.capture import Capture
from stillframe._core.checkpointer import Checkpointer, check_options
from stillframe._core.functions import snapshots
from stillframe._core.reader import Reading
from stillframe._core.restore import Restore
from stillframe._core.source import StateSource
from stillframe._tree import configs
from stillframe._tree.encode import Encoder
from stillframe._tree.matching import children, entries

_FIXED: dict[str, Any] = {"every": 1, "fresh": False, "preemption": False, "check_finite": False}
_PLANNING = ("create_local_plan", "resolve_data", "lookup_object", "transform_object")


class _TreeSource(StateSource):
    """The tree of one save. It loads nothing, since the Reader does that."""

    announces_start = False

    def __init__(self, among_ranks: bool) -> None:
        super().__init__({})
        self._among_ranks = among_ranks
        self._candidates: list[Any] = []  # for the owners of a tree
        self._found: Any = None

    def describe(self, encoder: Encoder, capture: Capture) -> dict[str, Any]:
        # DCP does not tell parameters from the rest, so all count as trained that may be.
        encoder.flags = TRAINED
        capture.excuse(untrained(self.state) if self._among_ranks else [])
        return dict(self.state)

    def plan_restore(self, reading: Reading, skip: list[str]) -> Restore:
        reading.state = reading.random = reading.extra = None
        return Restore(reading, {}, skip)

    def owners_of(self, tree: dict[str, Any]) -> Owners:
        """Searching the process takes long, so that is done only when the tree has changed."""
        owners = Owners(tree, self._candidates)
        if self._found != (list(tree), list(owners.parts), len(owners.unowned)):
            self._candidates = in_process()
            owners = Owners(tree, self._candidates)
            self._found = list(tree), list(owners.parts), len(owners.unowned)
        return owners


class _Run:
    """One for each location, whatever the writers, so that its staging memory is used again."""

    def __init__(self, location: bytes, step: int, options: dict[str, Any]) -> None:
        """It follows the newest snapshot up to `step`. Later ones are abandoned, and so spared."""
        self._location, self._facts = location, _facts(options)
        self._source = _TreeSource(_ranks_saving(options) > 1)
        self.checkpointer = Checkpointer(location, self._source, **options, **_FIXED)
        self._pending: Pending | None = None
        try:
            if self.checkpointer.restore() <= step:
                return
            if (earlier := newest_before(location, step + 1)) is not None:
                self.checkpointer.restore(earlier)
                return
        except DamagedError as error:
            warn(f"{error}. It stays, and step {step} starts the run over")
        self.checkpointer._start_over()

    def serves(self, step: int, options: dict[str, Any]) -> bool:
        goes_on = not self._pending or step >= self._pending.step
        return self._source.is_open and goes_on and self._facts == _facts(options)

    def save(self, tree: dict[str, Any], step: int, tag: str | None) -> Pending:
        source = self._source
        # A failure of the save before belongs to its future. Here only some ranks might raise it.
        if self._pending:
            with suppress(Error):
                self._pending.wait()
        script = source.owners_of(tree).script(self._location, in_training=True)
        source.state, source.script = tree, script
        try:
            self._pending = self.checkpointer.save(step, tag=tag)
            return self._pending
        finally:
            source.state, source.script = {}, None

    def await_in_background(self, pending: Pending) -> None:
        try:
            self.checkpointer._wait_beside_training(pending)
        except Error as error:
            warn(str(error))  # Nobody may ever ask the future.
            raise


_runs: dict[bytes, _Run] = {}


def _facts(options: dict[str, Any]) -> Any:
    group = distributed.group.WORLD if distributed.is_available() else None
    return options | {"meta": arguments.meta(options.get("meta"))}, id(group)


def _ranks_saving(options: dict[str, Any]) -> int:
    joins = arguments.flag("distributed", options.get("distributed", True))
    return place_in_job()[1] if joins else 1


class _Receipt:
    def __init__(self, wait: Callable[[], None]) -> None:
        self.wait = wait

    def __reduce__(self) -> Any:
        raise UsageError(
            "a stillframe Writer staged this state, and only that can write it, in a thread. Pass "
            "it as storage_writer, and leave async_checkpointer_type out"
        )


class Writer(StorageWriter, AsyncStager):
    """Saves `step` of the run at `location`. `options` are those of stillframe.Checkpointer.

    Like DCP's own writers it removes nothing, unless it is given `keep`.
    """

    __module__ = "stillframe.dcp"
    _synchronize_after_execute = False

    def __init__(
        self, location: arguments.Location, step: int, *, tag: str | None = None, **options: Any
    ) -> None:
        self._location = arguments.canonical(arguments.location(location))
        self._step = arguments.whole_number("the step", step, 0)
        arguments.tag(tag)
        check_options("Writer", options, ["tag"], _FIXED)
        self._tag, self._options = tag, {"keep": None} | options
        self._thread = threading.current_thread()
        self._collectives = True
        self._staged = False

    def __reduce__(self) -> Any:
        raise UsageError(
            "a stillframe Writer cannot go to another process, and needs none. Leave "
            "async_checkpointer_type out"
        )

    def stats(self) -> dict[str, Any]:
        """Checkpointer.stats(), of this process's saves to the location."""
        return _runs[self._location].checkpointer.stats() if self._location in _runs else {}

    def _save(self, planner: Any) -> Pending:
        tree: dict[str, Any] = {}
        for name, value in planner.state_dict.items():
            _check_leaf(name, value)
            flat_names.put(tree, planner.mappings.get(name, (name,)), value)
        run = _runs.get(self._location)
        if not run or not run.serves(self._step, self._options):
            run = _runs[self._location] = _Run(self._location, self._step, self._options)
        return run.save(tree, self._step, self._tag)

    # ---- AsyncStager ----

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        planner = DefaultSavePlanner(flatten_sharded_tensors=False)
        planner.set_up_planner(state_dict)
        pending, self._staged = self._save(planner), True
        return {"stillframe": _Receipt(partial(_runs[self._location].await_in_background, pending))}

    def close(self) -> None:
        """Waits for the location's last save, and frees its staging memory. Exit does so too."""
        if run := _runs.get(self._location):
            run.checkpointer.close()

    # ---- StorageWriter ----

    def reset(self, checkpoint_id: Any = None) -> None:
        check_checkpoint_id(checkpoint_id, self._location)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [replace(plan, storage_data=len(plans)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[Any]]:
        receipt = getattr(planner, "state_dict", {}).get("stillframe")
        if self._staged or isinstance(receipt, _Receipt):
            self._staged = False
            _check_planner(planner, (*_PLANNING, "set_up_planner"))
            if isinstance(receipt, _Receipt):
                receipt.wait()
                return done([])
        _check_planner(planner, _PLANNING)
        self._check_callers(plan.storage_data)
        self._save(planner).wait()
        return done([])

    def finish(self, metadata: Any, results: Any) -> None:
        """The commit has been made, and the manifests hold all that `metadata` says."""

    def _check_callers(self, count: int | None) -> None:
        if threading.current_thread() is not self._thread:
            raise UsageError(
                "a stillframe Writer saves on the thread that made it, and is its own stager. "
                "Leave async_stager out"
            )
        ranks = _ranks_saving(self._options)
        if self._collectives and count not in (None, ranks):
            raise UsageError(
                f"DCP is saving on {count} of the job's {place_in_job()[1]} ranks, and this "
                f"Writer on {ranks}. Save on all, or on one with no_dist=True and "
                "distributed=False"
            )


def newest_before(location: bytes, step: int) -> int | None:
    steps = [row.step for row in snapshots(location) if row.status == "ok" and not row.abandoned]
    return max((earlier for earlier in steps if earlier < step), default=None)


def check_checkpoint_id(given: Any, location: bytes) -> None:
    if given is not None and arguments.canonical(arguments.location(given)) != location:
        raise UsageError(
            f"checkpoint_id is {given!r}, and stillframe was given {native.text(location)}, which "
            "holds all steps of a run. Leave checkpoint_id out"
        )


def done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _check_planner(planner: SavePlanner, methods: tuple[str, ...]) -> None:
    for name in methods:
        if getattr(type(planner), name, None) is not getattr(DefaultSavePlanner, name):
            raise UsageError(
                f"{type(planner).__name__} has its own {name}(), and stillframe stores the state "
                "as it is given. Change the state before saving, and leave the planner out"
            )


def _check_leaf(name: str, value: Any) -> None:
    """Refuses what would be stored, and not come back as it was."""
    kind = type(value)
    if kind is torch.Tensor or is_dtensor(kind):
        return
    if configs.is_config(kind) and any(map(entries, children(value))):
        raise unstorable(name, f"DCP takes a nested {kind.__name__} for one value. Use a list")
    if not backends.stateful(value) and entries(value):
        for item in children(value):
            _check_leaf(name, item)
    elif hasattr(value, "__create_write_items__"):
        raise unstorable(name, f"a {kind.__name__} shards itself in its own way. Use a DTensor")
    elif backends.stateful(value):
        raise unstorable(
            name,
            f"it is a {kind.__name__}, which DCP would pickle, since it calls state_dict() only at "
            "the top. Move it there, or give its state in its place",
        )
