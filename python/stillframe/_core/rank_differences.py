"""Finds what differs by rank under one name, so that one rank's copy never stands for the rest."""

import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import MismatchError
from stillframe._core.reader import Part, Reading
from stillframe._core.saved_optimizers import is_optimizer, slots_of
from stillframe._tree.decode import Composite, Stored
from stillframe._tree.matching import child, holds_tensors

# What state_dict() has detached is no parameter any more, and only its name tells.
WEIGHTS, STATISTICS = ("weight", "bias"), ("running_mean", "running_var", "num_batches_tracked")
_NAMES_SHOWN = 20
_GENERATOR_BYTES = (16, 5056)  # of PyTorch's, on a GPU and on the host
_TWISTER_WORDS = 625

# What stands at one path, for each saved rank that has it.
Copies = list[tuple[Part, Any]]


def listing(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name:.200}" for name in names[:_NAMES_SHOWN]) + more


def entries(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple, deque)):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, (Stored, type)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def copies_below(copies: Copies) -> dict[Any, Copies]:
    found = defaultdict(list)
    for part, value in copies:
        for key, item in entries(value):
            found[key].append((part, item))
    # A stage may have None where another has its layers.
    return {
        key: [copy for copy in held if copy[1] is not None]
        if any(item is None for _, item in held) and any(holds_tensors(item) for _, item in held)
        else held
        for key, held in found.items()
    }


def below(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def last_word(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2]


def is_a(live: Any, module: str, name: str) -> bool:
    """For a class that is not to be imported."""
    return isinstance(live, getattr(sys.modules.get(module), name, ()))


def is_trained(reading: Reading, saved: Any) -> bool:
    """Whether it is or holds a parameter or an optimizer's state, as far as the snapshot says."""
    if isinstance(saved, Stored):
        is_marked = saved.options.get("requires_grad") or reading.facts(saved).trained
        return bool(is_marked) or last_word(saved.name) in WEIGHTS
    if isinstance(saved, Composite) or is_optimizer(saved):
        return True
    return any(is_trained(reading, item) for _, item in entries(saved))


def are_alike(reading: Reading, values: list[Any]) -> bool:
    """Shards are compared only with those of the same box."""
    seen: dict[Any, Any] = {}
    return len(values) < 2 or all(
        seen.setdefault(where, fact) == fact
        for value in values
        for where, fact in _facts(reading, value, ())
    )


def _facts(reading: Reading, value: Any, at: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Stored):
        if value.span_bytes or value.global_shape is None:
            box = (value.offset or (0,) * len(value.shape), value.shape)
            yield at, (value.dtype, value.whole_shape)
            yield (*at, Stored, box), reading.facts(value).content
    elif inner := list(entries(value)):
        yield at, {key for key, _ in inner}
        for key, item in inner:
            yield from _facts(reading, item, (*at, key))
    else:
        yield at, value if value == value else "nan"


def _is_random_state(saved: Any) -> bool:
    if isinstance(saved, Stored):
        return saved.dtype == "uint8" and saved.span_bytes in _GENERATOR_BYTES
    if isinstance(saved, bytes):
        return len(saved) == _GENERATOR_BYTES[-1]
    if isinstance(saved, dict):
        return "bit_generator" in saved
    if type(saved) is not tuple or len(saved) < 3:
        return False
    return saved[0] == "MT19937" or (type(saved[1]) is tuple and len(saved[1]) == _TWISTER_WORDS)


def _is_measurement(saved: Any) -> bool:
    """A real number, as a running loss is. No place in the data is one."""
    if isinstance(saved, Stored):
        return "float" in saved.dtype and saved.span_bytes <= saved.item_bytes
    if isinstance(saved, (list, deque)):
        return all(map(_is_measurement, saved))
    return isinstance(saved, float) or is_a(saved, "numpy", "floating")


def _branches(saved: Any) -> bool:
    """A list of numbers is one value."""
    if isinstance(saved, (list, tuple, deque)):
        return not saved or not all(isinstance(item, (int, str)) for item in saved)
    return isinstance(saved, dict)


def _is_within_epoch(live: Any, saved: Any) -> bool | None:
    """Whether a loader's position counts for the saved ranks alone. None if this is no loader."""
    if judge := getattr(type(live), "stillframe_is_within_epoch", None):
        return bool(judge(saved))
    if is_a(live, "torch.utils.data", "DataLoader"):
        has_begun = any(key != "stillframe" for key, _ in entries(saved))
        return has_begun and not child(saved, "_iterator_finished")
    if is_a(live, "torch.utils.data", "DistributedSampler"):
        return any(item for key, item in entries(saved) if key not in ("epoch", "seed"))
    return None


class RankDifferences:
    """With `positions` it looks at plain values too, since any of them may be a data position."""

    def __init__(self, reading: Reading, skips: Callable[[str], bool], positions: bool) -> None:
        self._reading, self._skips, self._positions = reading, skips, positions
        self._buffers = set(STATISTICS)  # and those of the modules within other objects

    def find(self, live: Any, copies: Copies, path: str, everywhere: int) -> Iterator[str]:
        """`everywhere` is how many of the ranks have the object that this is a part of."""
        values = [value for _, value in copies]
        if self._skips(path):
            return
        if backends.of_array(live) or backends.stateful(live):
            everywhere = len(copies)
            for inner in getattr(live, "__dict__", {}).values():
                if is_a(inner, "torch.nn", "Module"):
                    self._buffers.update(last_word(name) for name, _ in inner.named_buffers())
        if all(map(is_optimizer, values)):
            yield from [] if self._optimizers_agree(copies, path) else [path]
        elif is_a(live, "torch.nn", "Module"):
            yield from self._in_module(live, copies, path)
        elif _is_within_epoch(live, values[0]) is not None:
            if self._positions and any(_is_within_epoch(live, value) for value in values):
                yield path
        elif self._may_drift(live, values):
            return
        elif all(map(_branches, values)):
            found = [
                name
                for key, inner in copies_below(copies).items()
                for name in self.find(child(live, key), inner, below(path, key), everywhere)
            ]
            # The rest of an optimizer's state would be of no use without them.
            yield from [path] if found and is_a(live, "torch.optim", "Optimizer") else found
        elif any(is_trained(self._reading, value) for value in values):
            yield from [] if are_alike(self._reading, values) else [path]
        elif self._positions and (len(copies) < everywhere or not are_alike(self._reading, values)):
            yield path

    def _may_drift(self, live: Any, values: list[Any]) -> bool:
        is_generator = backends.stateful(live) and not hasattr(live, "state_dict")
        drifts = is_generator or all(
            _is_random_state(v) or _is_measurement(v) or self._may_be_buffer(v) for v in values
        )
        return drifts and not any(is_trained(self._reading, value) for value in values)

    def _may_be_buffer(self, saved: Any) -> bool:
        return isinstance(saved, Stored) and (
            last_word(saved.name) in self._buffers or self._reading.facts(saved).trained is None
        )

    def _in_module(self, module: Any, copies: Copies, path: str) -> Iterator[str]:
        module = backends.training().unwrapped(module)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        buffers = dict(module.named_buffers(remove_duplicate=False))
        for name, inner in copies_below(copies).items():
            values = [value for _, value in inner]
            if name in buffers or self._skips(below(path, name)):
                continue
            trained = name in parameters or is_trained(self._reading, values)
            if trained and not are_alike(self._reading, values):
                yield below(path, name)

    def _optimizers_agree(self, copies: Copies, path: str) -> bool:
        found = defaultdict(list)
        for part, saved in copies:
            for slot in slots_of(part, saved, path):
                found[slot.key, "options"].append(slot.options)
                found[slot.key, "state"] += [slot.state] * slot.is_held
        return all(are_alike(self._reading, values) for values in found.values())


def refuse_rank_differences(reading: Reading, paths: list[str] | None) -> None:
    """Raises if parameters or optimizer state at or under `paths` differ by rank. No collective."""
    if reading.saved_ranks == 1:
        return
    wanted = set(paths or ())
    on_the_way = {"", *(above for path in wanted for above in _prefixes(path))}

    def skips(path: str) -> bool:
        return paths is not None and path not in on_the_way and wanted.isdisjoint(_prefixes(path))

    copies = [(part, part.state) for part in map(reading.part, range(reading.saved_ranks))]
    if names := list(RankDifferences(reading, skips, False).find(None, copies, "", len(copies))):
        raise MismatchError(
            f"the {reading.saved_ranks} ranks of {reading.name} hold different values as "
            f"{listing(names)}, and no rank's can stand for the others'. Leave them out, or read "
            "each rank's with stillframe.load(rank=N)"
        )


def _prefixes(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), "{}/{}".format)
