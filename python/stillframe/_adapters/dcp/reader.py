"""DCP's StorageReader. It shows each tensor as one chunk, and finds the shards as it reads."""

import io
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from stillframe._adapters.dcp import flat_names, restore
from stillframe._adapters.dcp.owners import note_as_built
from stillframe._adapters.dcp.writer import check_checkpoint_id, done, newest_before
from stillframe._arrays.torch import backend
from stillframe._arrays.torch.composites import is_sparse, overwrite
from stillframe._arrays.torch.team import place_in_job
from stillframe._binding import arguments, native
from stillframe._binding.errors import (
    DamagedError,
    Error,
    MismatchError,
    NotFoundError,
    announce,
    warn,
)
from stillframe._core import reader
from stillframe._core.rank_differences import refuse_rank_differences
from stillframe._tree.decode import Composite, Stored
from stillframe._tree.matching import describe


class _Leaf(NamedTuple):
    path: flat_names.Path
    saved: Any
    reading: reader.Reading


class _Snapshot:
    """What any rank saved, by DCP's names. Where several saved one name, this rank's own."""

    def __init__(self, location: bytes, step: int | None, tag: str | None) -> None:
        self._reader = reader.Reader(location, step, tag)
        info = self._reader.info
        self.step: int = info.step
        self.name = native.text(info.name)
        self.leaves: dict[str, _Leaf] = {}
        self.readings: list[reader.Reading] = []

    def close(self) -> None:
        self._reader.close()

    def index(self, rank: int) -> None:
        ranks = self._reader.info.ranks
        for other in range(rank, rank + ranks):
            reading = reader.Reading(self._reader, other % ranks, ranks)
            reading.planned(self._add)
            self.readings.append(reading)

    def _add(self, reading: reader.Reading) -> None:
        if not isinstance(reading.state, dict):
            raise MismatchError(f"{reading.name} holds no dict. Read it with stillframe.load()")
        for path, saved in flat_names.leaves(reading.state):
            self.leaves.setdefault(".".join(map(str, path)), _Leaf(path, saved, reading))


class Reader(StorageReader):
    """Loads the newest intact snapshot at `location`, or the one named. It only reads.

    `step` is that snapshot's, or None if the run never committed one.
    """

    __module__ = "stillframe.dcp"

    def __init__(
        self, location: arguments.Location, step: int | None = None, *, tag: str | None = None
    ) -> None:
        self._location = arguments.canonical(arguments.location(location))
        self._named = step is not None or tag is not None
        self._tag = tag
        self._name: str | None = None
        self._metadata = Metadata({}, {})
        self.step: int | None = None
        note_as_built(self._location)
        # Now, since dcp.load() hides what read_metadata() raises.
        try:
            self._choose(step)
        except NotFoundError:
            if self._named or self.step is not None:
                raise
            if place_in_job()[0] == 0:
                announce(f"{native.text(self._location)} has no snapshot to load")

    def _choose(self, step: int | None) -> None:
        while True:
            with closing(_Snapshot(self._location, step, self._tag)) as snapshot:
                self.step, self._name = snapshot.step, snapshot.name
                try:
                    snapshot.index(place_in_job()[0])
                except DamagedError as error:
                    step = self._step_before(str(error))
                    continue
                leaves = snapshot.leaves
                self._metadata = Metadata(
                    {name: _metadata_of(name, leaf.saved) for name, leaf in leaves.items()},
                    {name: leaf.path for name, leaf in leaves.items()},
                )
                return

    def _step_before(self, damage: str) -> int:
        earlier = None if self._named else newest_before(self._location, self.step or 0)
        if earlier is None:
            raise DamagedError(f"{damage}. Name another step, or run `stillframe repair`")
        warn(f"{damage}. Loading step {earlier} instead")
        return earlier

    def reset(self, checkpoint_id: Any = None) -> None:
        check_checkpoint_id(checkpoint_id, self._location)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self.step is None:
            raise NotFoundError(
                f"{native.text(self._location)} has no snapshot. Check the location, or load "
                "only if the Reader's step is not None"
            )

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._name)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        names = sorted({plan.storage_data for plan in plans})
        if len(names) > 1:
            raise MismatchError(
                f"the ranks chose different snapshots of {native.text(self._location)}: "
                f"{', '.join(names[:4])}. Wait for the save under way, or name a step"
            )
        return [replace(plan, storage_data=len(plans)) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: Any) -> Future[None]:
        """If any rank meets damage, all go back to the step before."""
        described = self._metadata.state_dict_metadata
        together = plan.storage_data > 1 and plan.storage_data == distributed.get_world_size()
        while True:
            failure: Exception | None = None
            try:
                self._read(plan.items, planner)
            except Exception as error:
                failure = error
            outcomes = [failure and (isinstance(failure, DamagedError), str(failure))]
            if together:
                own, outcomes = outcomes[0], outcomes * plan.storage_data
                distributed.all_gather_object(outcomes, own)
            failures = [outcome for outcome in outcomes if outcome]
            may_fall_back = together or plan.storage_data == 1
            if not (failures and may_fall_back and all(damaged for damaged, _ in failures)):
                if failure:
                    raise failure
                return done(None)
            self._choose(self._step_before(failures[0][1]))
            if self._metadata.state_dict_metadata != described:
                raise DamagedError(
                    f"a damaged snapshot has partly filled the state, and step {self.step} has "
                    "other tensors. Build the state again, and name that step"
                )

    def _read(self, items: list[ReadItem], planner: Any) -> None:
        step = None if self._tag else self.step
        with closing(_Snapshot(self._location, step, self._tag)) as snapshot:
            if snapshot.name != self._name:
                raise MismatchError(
                    f"step {self.step} of {native.text(self._location)} has been replaced since "
                    "this Reader was made. Make a new one"
                )
            snapshot.index(place_in_job()[0])
            if place_in_job()[1] != len(snapshot.readings):
                paths = (snapshot.leaves[item.storage_index.fqn].path for item in items)
                refuse_rank_differences(
                    snapshot.readings[0], ["/".join(map(str, path)) for path in paths]
                )
            last_steps = [
                _plan(item, snapshot.leaves[item.storage_index.fqn], planner) for item in items
            ]
            if tree := getattr(planner, "original_state_dict", None):
                own = snapshot.readings[0]
                with own.interpreting():
                    last_steps.append(
                        restore.plan(tree, own, self._location, place_in_job()[0] == 0)
                    )
            for reading in snapshot.readings:
                reading.read()
            for last_step in last_steps:
                last_step()


def _metadata_of(name: str, saved: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(saved, Stored) or not flat_names.is_tensor(saved):
        return BytesStorageMetadata()
    dtype, size = vars(torch).get(saved.dtype), torch.Size(saved.whole_shape)
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != saved.item_bytes:
        raise Error(f"cannot load {name}: this PyTorch has no dtype {saved.dtype:.100}. Upgrade it")
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(dtype), size, [whole])


def _plan(item: ReadItem, leaf: _Leaf, planner: Any) -> Callable[[], None]:
    """Asks for the item's bytes, and returns what hands them over once they are read."""
    saved, reading = leaf.saved, leaf.reading
    if not isinstance(saved, Stored) or not flat_names.is_tensor(saved):
        with reading.interpreting():
            value = reading.new(saved, "cpu")
        return lambda: _give_value(item, reading.finished(value), saved, planner)
    target = planner.resolve_tensor(item).detach()
    if target.shape != item.lengths:
        raise MismatchError(
            f"{item.dest_index.fqn} is {describe(target)} here, and DCP asks for "
            f"{list(item.lengths)} of {reading.name}. Build it as it was"
        )
    fits = type(target) is torch.Tensor and backend.dtype_name(target) == saved.dtype
    place = target if fits else torch.empty(target.shape, dtype=vars(torch)[saved.dtype])
    if place.numel():
        reading.into(place, tuple(item.storage_offsets), saved, backend)
    return partial(_give_tensor, item, target, place, planner)


def _give_tensor(item: ReadItem, target: torch.Tensor, place: torch.Tensor, planner: Any) -> None:
    if place is not target:
        target.copy_(place)
    planner.commit_tensor(item, target)


def _give_value(item: ReadItem, value: Any, saved: Any, planner: Any) -> None:
    name = item.dest_index.fqn
    live = getattr(planner, "state_dict", {}).get(name)
    if is_sparse(live) and is_sparse(value):
        overwrite(live, value.to(live.device))  # type: ignore[union-attr]
    elif isinstance(saved, Composite) and isinstance(live, torch.Tensor):
        with torch.no_grad():
            live.copy_(value.to(live.device))
    elif type(planner).load_bytes is not DefaultLoadPlanner.load_bytes:
        # It expects a pickle. This one is made here, of plain values, so it runs no stored code.
        pickled = io.BytesIO()
        torch.save(value, pickled)
        pickled.seek(0)
        planner.load_bytes(item, pickled)
    elif planner.flatten_state_dict:
        flat_names.put(planner.original_state_dict, planner.mappings[name], value)
    else:
        planner.original_state_dict[name] = value
