"""Joins the parts of ranks that hold different names, as the stages of a pipeline do."""

from collections import defaultdict
from typing import Any

from stillframe._core.rank_differences import Copies, are_alike, below, copies_below, is_trained
from stillframe._core.reader import Reading
from stillframe._core.saved_optimizers import (
    PARTITION,
    Slot,
    assemble,
    is_optimizer,
    options_of,
    slots_of,
    without_partition,
)
from stillframe._tree.decode import Stored, rebuild
from stillframe._tree.matching import at, holds_tensors


class Stages:
    """Of what several ranks hold it takes the reading's own rank's, or else the lowest's."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        others = (rank for rank in range(reading.saved_ranks) if rank != reading.own.rank)
        self.parts = [reading.own, *map(reading.part, others)]
        self.copies: Copies = [(part, part.state) for part in self.parts]

    def whole(self) -> Any:
        return self.joined(self.copies, "")

    def joined(self, copies: Copies, path: str) -> Any:
        first = copies[0][1]
        copies = [(part, value) for part, value in copies if type(value) is type(first)]
        is_plain = path and not any(holds_tensors(value) for _, value in copies)
        if (len(copies) == 1 or is_plain) and not (is_optimizer(first) and PARTITION in first):
            return first
        if all(is_optimizer(value) for _, value in copies):
            return self._joined_optimizer(copies, path)
        is_list = isinstance(first, (list, tuple))
        if not (
            is_trained(self._reading, [value for _, value in copies])
            if is_list
            else isinstance(first, dict)
        ):
            return first
        found = copies_below(copies)
        items = {key: self.joined(inner, below(path, key)) for key, inner in found.items()}
        return with_items(copies, items)

    def slots(self, copies: Copies, path: str) -> dict[Any, Slot]:
        """An optimizer's, of all ranks. It also tells the reading which shards belong together."""
        found = defaultdict(list)
        for part, saved in copies:
            for slot in slots_of(part, saved, path):
                found[slot.key].append((part, slot))
        holders = {key: [s for s in slots if s[1].is_held] or slots for key, slots in found.items()}
        for held in holders.values():
            self._join_pieces([(part, slot.state) for part, slot in held])
        return {key: held[0][1] for key, held in holders.items()}

    def completed(self, saved: Any, path: str) -> Any:
        """This rank's part of a partitioned optimizer, with the state that the others saved."""
        copies = [
            (part, found) for part, state in self.copies if is_optimizer(found := at(state, path))
        ]
        slots, (part, own) = self.slots(copies, path), copies[0]
        numbers = (number for group in own["param_groups"] for number in group["params"])
        states = (slots[slot.key].state for slot in slots_of(part, own, path))
        pairs = zip(numbers, states, strict=True)
        return without_partition(saved) | {"state": {n: s for n, s in pairs if s is not None}}

    def _join_pieces(self, copies: Copies) -> None:
        if all(isinstance(value, Stored) for _, value in copies):
            self._reading.join_shards([value for _, value in copies])
        for inner in copies_below(copies).values():
            self._join_pieces(inner)

    def _joined_optimizer(self, copies: Copies, path: str) -> Any:
        first, slots = copies[0][1], self.slots(copies, path)
        has_all = len(slots) == sum(len(group["params"]) for group in first["param_groups"])
        if has_all and PARTITION not in first:
            return first
        groups: defaultdict[int, list[tuple[Any, list[Slot]]]] = defaultdict(list)
        for index, group in enumerate(first["param_groups"]):
            groups[index].append((options_of(group), []))
        for slot in slots.values():
            alike = (g for g in groups[slot.group] if self._same_options(g[0], slot))
            if not (group := next(alike, None)):
                groups[slot.group].append(group := (slot.options, []))
            group[1].append(slot)
        ordered = [group for index in sorted(groups) for group in groups[index]]
        if any(slot.parameter for slot in slots.values()):
            return assemble(first, ordered)
        # torch.distributed.checkpoint has names in place of positions.
        return without_partition(first) | {
            "state": {key: slot.state for key, slot in slots.items() if slot.state is not None},
            "param_groups": [
                options | {"params": [slot.key for slot in held]} for options, held in ordered
            ],
        }

    def _same_options(self, options: Any, slot: Slot) -> bool:
        return are_alike(self._reading, [options, slot.options])


def with_items(copies: Copies, items: dict[Any, Any]) -> Any:
    """A container like the first copy, with all copies' versions of modules."""
    first = copies[0][1]
    if not isinstance(first, dict):
        return type(first)(items.values())
    joined = rebuild(first, lambda _, item: item)
    joined.clear()
    for key, item in items.items():
        joined[key] = item
    if hasattr(first, "_metadata"):
        joined._metadata = first._metadata.copy()
        for _, other in copies:
            for name, version in getattr(other, "_metadata", {}).items():
                joined._metadata.setdefault(name, version)
    return joined
