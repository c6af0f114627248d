"""Fits a snapshot to a rank of a job that may be laid out otherwise than the one that saved it.

The ranks first compare names among themselves, so an unchanged job reads no other rank's part.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import MismatchError
from stillframe._core.rank_differences import (
    Copies,
    RankDifferences,
    are_alike,
    below,
    copies_below,
    entries,
    is_a,
    is_trained,
    listing,
)
from stillframe._core.reader import Part, Reading
from stillframe._core.saved_optimizers import Slot, assemble, is_optimizer, options_of, record_of
from stillframe._core.stages import Stages, with_items
from stillframe._tree.decode import Stored
from stillframe._tree.matching import box_of, child, children, memory_of, without_wrappers
from stillframe._tree.skip import Skip


def fit_to_rank(
    reading: Reading, state: Mapping[str, Any], skip: Iterable[str] = (), *, positions: bool = True
) -> None:
    """Rewrites `reading` for this rank, or refuses. All ranks call it, at the start of the plan.

    `positions=False` is for an adapter that checks its data position itself.
    """
    if not isinstance(reading.state, dict):
        return
    several = max(reading.ranks, reading.saved_ranks) > 1
    random = child(reading.random, "torch")
    used_gpus = child(random, "device") is not None and backends.training_in_use()
    if not (several or used_gpus):
        return
    live = _Live(dict(state), skip)
    if several:
        _fit(reading, live, positions)
    if used_gpus:
        _follow_gpus(reading, live, random)


def _follow_gpus(reading: Reading, live: "_Live", random: dict[str, Any]) -> None:
    gpu_moves = backends.training().gpu_moves
    found = [(saved, memory_of(tensor)) for tensor, saved in live.pairs(reading.state)]
    pairs = [(saved.rank, saved.device, memory.device) for saved, memory in found if memory]
    random["moves"] = gpu_moves(random, (p[1:] for p in pairs if p[0] == reading.own.rank))
    reading.gpu_moves = gpu_moves(random, (pair[1:] for pair in pairs)) | random["moves"]


def _entry(path: str, name: Any) -> str:
    """The path of a module's entry, which neither a wrapper nor pruning changes."""
    return f"{path}/{without_wrappers(name).removesuffix('_orig').removesuffix('_mask')}"


class _Live:
    """The paths of this rank's tensors and objects, and of its modules' entries."""

    def __init__(self, state: dict[str, Any], skip: Iterable[str]) -> None:
        self.state = state
        self.skips = Skip(list(skip)).covers
        self.things: dict[str, Any] = {}
        self.modules: set[str] = set()
        self.containers: set[str] = set()
        self.paths_of: dict[int, list[str]] = {}  # by the id of a parameter
        self._add(state, "")
        self.things |= {name: value for name, value in state.items() if value is not None}

    def _add(self, value: Any, path: str) -> bool:
        if is_a(value, "torch.nn", "Module"):
            self.modules.add(path)
            self._add_module(backends.training().unwrapped(value), path)
        elif backends.of_array(value) or backends.stateful(value):
            self.paths_of.setdefault(id(value), []).append(path)
        elif children(value) and sum(self._add(v, below(path, k)) for k, v in entries(value)):
            self.containers.add(path)
        else:
            return False
        self.things[path] = value
        return True

    def _add_module(self, module: Any, path: str) -> None:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for name, item in backends.training().module_state(module).items():
            self.things[_entry(path, name)] = item
            self.paths_of.setdefault(id(parameters.get(name, item)), []).append(_entry(path, name))

    def path_below(self, path: str, key: Any) -> str:
        return _entry(path, key) if path in self.modules else below(path, key)

    def walk(self, saved: Any, path: str = "") -> Iterator[tuple[str, Any, bool]]:
        """Each saved path down to where the live state ends, and whether it is in a module."""
        for key, item in entries(saved):
            where = self.path_below(path, key)
            if item is not None and not self.skips(where):
                yield where, item, path in self.modules
                if where in self.modules or where in self.containers:
                    yield from self.walk(item, where)

    def names_in(self, reading: Reading, part: Part) -> set[str]:
        """Less what a restore may add to a container, which no rank needs to hold."""
        return {
            path
            for path, item, in_module in self.walk(part.state)
            if in_module or path in self.things or "/" not in path or is_trained(reading, item)
        }

    def pairs(self, saved: Any) -> Iterator[tuple[Any, Stored]]:
        for path, item, _ in self.walk(saved):
            live = self.things.get(path)
            framework = backends.of_array(live)
            if isinstance(item, Stored) and framework and not framework.is_unfillable(live):
                yield live, item


def _is_cut_anew(live: Any, saved: Stored) -> bool:
    training = backends.training_in_use()
    if shard := training and training.shard_of(live):
        ours = [(offset, tuple(part.shape)) for part, offset in shard.parts()]
        return ours != [(box.offset, box.shape) for box in saved.boxes or ()]
    local, offset = box_of(live)
    if local is live:
        return saved.shape != saved.whole_shape
    return (offset, tuple(local.shape)) != (saved.offset or (0,) * len(offset), saved.shape)


def _fit(reading: Reading, live: _Live, positions: bool) -> None:
    def on_any_rank(condition: Any) -> bool:
        return bool(reading.union({""} if condition else set()))

    resized = reading.ranks != reading.saved_ranks
    recut = resized or on_any_rank(any(_is_cut_anew(*pair) for pair in live.pairs(reading.state)))
    ours = {path for path in live.things if path and not live.skips(path)}
    own = live.names_in(reading, reading.own)
    parts = _share_to_compare(reading) if recut else []
    lacking, surplus = reading.union(ours - own), reading.union(own - ours)
    staged = any(live.names_in(reading, part) != own for part in parts)
    stages = Stages(reading) if on_any_rank(own & lacking or ours & surplus or staged) else None
    held = reading.union(set(live.things)) if stages else set()
    copies = stages.copies if stages else [(part, part.state) for part in parts]

    differences = RankDifferences(reading, live.skips, positions and resized)
    names: list[str] = []
    for key, inner in copies_below(copies).items():
        # A stage's own entry need not be on every rank.
        if live.state.get(key) is not None:
            names += differences.find(live.state[key], inner, str(key), len(inner))
    if names:
        raise MismatchError(
            f"{reading.name} was saved by {reading.saved_ranks} rank"
            f"{'s' * (reading.saved_ranks > 1)}, and this job of {reading.ranks} is laid out "
            f"otherwise. These belong to single ranks, and would be dropped or copied to another: "
            f"{listing(names)}. Resume with the ranks as they were, or leave them out with "
            f"skip={names[:3]!r:.600}{' and so on' * (len(names) > 3)}"
        )
    if stages:
        _Restaging(reading, live, stages, held).rewrite()


def _share_to_compare(reading: Reading) -> list[Part]:
    """Each rank takes a run of the saved ones and the one before, so the runs form a chain."""
    start, end = (
        n * reading.saved_ranks // reading.ranks for n in (reading.rank, reading.rank + 1)
    )
    ranks = {reading.own.rank, *range(max(start - 1, 0), end)}
    # Ranks that repeat a shard are not neighbours, so one rank looks for those among all.
    if reading.rank == 0 and any(stored.global_shape is not None for stored in reading.tensors):
        first: dict[int, tuple[int, int]] = {}
        for rank in range(reading.saved_ranks):
            words = reading.fingerprints(rank)
            for content, shard in zip(words[::2], words[1::2], strict=True):
                if shard and first.setdefault(shard, (content, rank))[0] != content:
                    ranks |= {first[shard][1], rank}
    return list(map(reading.part, sorted(ranks)))


class _Restaging:
    """Gives this rank the names that it holds now, from whichever ranks saved them."""

    def __init__(self, reading: Reading, live: _Live, stages: Stages, held: set[str]) -> None:
        self._reading, self._live, self._stages, self._held = reading, live, stages, held
        self._dropped: list[str] = []

    def rewrite(self) -> None:
        reading = self._reading
        reading.built, reading.beside = dict(reading.built), dict(reading.beside)
        reading.tensors, reading.optimizers = list(reading.tensors), []
        reading.state = self._gather(self._stages.copies, "")
        if self._dropped:
            raise MismatchError(
                f"{reading.name} holds {listing(self._dropped)}, which no rank of this job has. "
                "Give every layer to a stage, or leave them out with skip=[...]"
            )

    def _gather(self, copies: Copies, path: str) -> Any:
        live, (first_part, first) = self._live, copies[0]
        if live.skips(path):
            return first
        self._take_records(copies if path in live.modules else copies[:1], path)
        if is_a(live.things.get(path), "torch.optim", "Optimizer") and is_optimizer(first):
            return self._optimizer(live.things[path], copies, path)
        is_opened = path in live.modules or path in live.containers or not path
        if not is_opened or not isinstance(first, (dict, list, tuple)):
            return first
        items = {}
        for key, inner in copies_below(copies).items():
            where = live.path_below(path, key)
            if where in live.things or live.skips(where):
                items[key] = self._gather(inner, where)
            elif where in self._held:
                if key in dict(entries(live.things.get(path))):
                    items[key] = None
            elif self._would_be_lost(inner, path):
                self._dropped.append(below(path, key))
            elif inner[0][0] is first_part or not path:
                items[key] = inner[0][1]
        return with_items(copies, items)

    def _would_be_lost(self, copies: Copies, above: str) -> bool:
        """A job may leave out an entry of the state that all ranks had, such as the optimizer."""
        if not above and len(copies) == len(self._stages.parts):
            return False
        return above in self._live.modules or is_trained(self._reading, [v for _, v in copies])

    def _take_records(self, copies: Copies, path: str) -> None:
        for field in ("built", "beside"):
            records = [getattr(part, field).get(path) for part, _ in copies]
            if found := [record for record in records if record is not None]:
                getattr(self._reading, field)[path] = _joined_record(found)

    def _optimizer(self, optimizer: Any, copies: Copies, path: str) -> Any:
        reading, first = self._reading, copies[0][1]
        slots = list(self._stages.slots(copies, path).values())
        paths = {slot.key: self._path_of(slot.key) for slot in slots if slot.parameter}
        has_all = len(slots) == sum(len(group["params"]) for group in first["param_groups"])
        if has_all and all(name in self._live.things for name in paths.values()):
            self._record(copies[0][0], path, slots)
            return first
        options = [list(map(options_of, saved["param_groups"])) for _, saved in copies]
        if not all(slot.parameter for slot in slots):
            raise self._cannot_follow(path, "the state lacked some of its parameters")
        # A scheduler knows the groups only by position.
        if not are_alike(reading, options):
            raise self._cannot_follow(path, "its groups or their options differ by rank")
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        places = {
            name: place
            for place, parameter in enumerate(parameters)
            for name in self._live.paths_of.get(id(parameter), ())
        }
        # What this rank holds and does not train goes last, for the restore to judge.
        ours = [slot for slot in slots if paths[slot.key] in self._live.things]
        ours.sort(key=lambda slot: (slot.group, places.get(paths[slot.key], len(parameters))))
        self._record(copies[0][0], path, ours)
        groups = [[slot for slot in ours if slot.group == n] for n in range(len(options[0]))]
        return assemble(first, list(zip(options[0], groups, strict=True)))

    def _record(self, part: Part, path: str, slots: list[Slot]) -> None:
        reading, rows = self._reading, []
        for slot in slots:
            rows.append(len(reading.tensors) if slot.parameter else None)
            reading.tensors += [slot.parameter] if slot.parameter else []
        if record := record_of(part.optimizers, path):
            reading.optimizers.append(record | {"parameters": rows})

    def _path_of(self, stored_name: str) -> str:
        above, _, name = stored_name.rpartition("/")
        return self._live.path_below(above, name)

    def _cannot_follow(self, path: str, cause: str) -> MismatchError:
        return MismatchError(
            f"{path} of {self._reading.name} cannot follow its parameters to other stages: "
            f"{cause}. Resume with the stages as they were, or pass skip=[{path!r}]"
        )


def _joined_record(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Lists are joined by union and dicts by update. Otherwise the first one wins."""
    joined = dict(records[0])
    for record in records[1:]:
        for field, value in record.items():
            known = joined.setdefault(field, value)
            if type(known) is type(value) is list:
                joined[field] = list(dict.fromkeys(known + value))
            elif isinstance(known, dict) and isinstance(value, dict):
                joined[field] = value | known
    return joined
