"""Matches a live state with a snapshot, and refuses before anything is overwritten."""

from collections.abc import Callable
from typing import Any

from . import _frameworks, _random, _suggest
from ._containers import Containers
from ._decode import Composite, Stored, rebuild
from ._errors import Error, MismatchError, UsageError, warn
from ._matching import (
    box_of,
    child,
    describe,
    has_other_indices,
    holds_tensors,
    memory_of,
    pairs,
    why_not,
)
from ._native import HOST
from ._reader import Reading, lies_alike
from ._table import span

_DIFFERENCES_SHOWN = 20
RANDOM = "random"


class Restore:
    """Plans when it is made. After the read, apply() hands the values to their owners."""

    def __init__(self, reading: Reading, state: dict[str, Any], skip: list[str]) -> None:
        self._reading = reading
        self._skip = dict.fromkeys(skip, False)
        self._skippable: list[str] = []
        self._skipped: list[Any] = []
        self._restored: list[Any] = []  # the live tensors and objects
        self._differences: list[str] = []
        self._afterwards: list[tuple[str, Callable[[], Any]]] = []
        self._claims: list[tuple[int, int, int, tuple[int, ...], str]] = []
        self._adopted: dict[tuple[int, int], tuple[int, int]] = {}
        self._crowded: set[str] = set()
        self._last_checks: list[Callable[[], None]] = []
        self.step, self.extra = reading.step, reading.new(reading.extra)
        self.finished = reading.finished
        self.gradient_orders = (reading.random or {}).get("ddp", {})

        saved = reading.state if isinstance(reading.state, dict) else {}
        containers = Containers(self, reading)
        for name, live in state.items():
            if live is None or self.skips(name, live):
                continue
            if name not in saved:
                self.differs(name, "is not in the snapshot")
            elif containers.merge(live, saved[name], name) is not live:
                self.differs(
                    name, f"is {describe(live)} here, and {describe(saved[name])} in the snapshot"
                )
        self._unused = [
            str(name)
            for name, value in saved.items()
            if value is not None and state.get(name) is None and not self.skips(str(name))
        ]
        # A new rank that took another's random state would draw the same numbers as that one.
        self._restore_random = not self.skips(RANDOM) and reading.has_own_part
        for last_check in (*self._last_checks, self._check_ties):
            last_check()
        self._refuse_if_different()

    def apply(self) -> None:
        # First, because an object may load gradients.
        if _frameworks.if_in_use("torch"):
            _frameworks.named("torch_step").forget_unfinished_step(self._restored, self._skipped)
        for path, action in self._afterwards:
            try:
                action()
            except Exception as error:
                raise Error(
                    f"cannot restore {path} from {self._reading.name}: {error!r}. The state is "
                    f"partly restored; fix that, or pass skip=[{path!r}]"
                ) from error
        self._afterwards.clear()
        if self._unused:
            warn(
                f"{self._reading.name} also holds {', '.join(self._unused)}, which the state lacks "
                "or has as None"
            )
        # Last, because loading may draw random numbers.
        if self._restore_random:
            _random.set_state(self._reading.random)

    # ---- For the frameworks' planners too ----

    def differs(self, path: str, how: str) -> None:
        self._differences.append(f"{path} {how}")

    def afterwards(self, path: str, action: Callable[[], Any]) -> None:
        self._afterwards.append((path, action))

    def check_last(self, check: Callable[[], None]) -> None:
        """For a check that needs to know where all the other tensors go."""
        self._last_checks.append(check)

    def optimizer_record(self, path: str) -> tuple[str | None, list[Stored | None]]:
        """The saved optimizer's class, and its parameters where the snapshot holds them."""
        key = path.encode(errors="surrogatepass").hex()
        for record in self._reading.optimizers:
            if record["path"] == key:
                rows, tensors = record["parameters"], self._reading.tensors
                return record["class"], [None if row is None else tensors[row] for row in rows]
        return None, []

    def skips(self, path: str, live: Any = None) -> bool:
        """A skipped name covers what is under it: "model/head" covers "model/head.weight"."""
        if self._skip:
            self._skippable.append(path)
        hits = [name for name in self._skip if f"{path}.".startswith((f"{name}.", f"{name}/"))]
        self._skip.update(dict.fromkeys(hits, True))
        if hits:
            self._skipped.append(live)
        return bool(hits)

    def fill(self, live: Any, saved: Any, path: str) -> Any:
        """The live tensor takes the saved values, or that is a difference."""
        problem = why_not(live, saved)
        if problem and has_other_indices(live, saved):
            self._restored.append(live)
            loaded, sparse = (
                self._reading.new(saved, live.device),
                _frameworks.named("torch_composites"),
            )
            self.afterwards(path, lambda: sparse.overwrite(live, self.finished(loaded)))
        elif problem:
            self.differs(path, problem)
        else:
            self._restored.append(live)
            for part, stored in pairs(live, saved):
                self._write(part, stored, path)
        return live

    def adopt(self, live: Any, saved: Any, device: Any = None) -> Any:
        """The saved value, for load_state_dict(): in the live tensors where they fit."""
        if not isinstance(saved, (Stored, Composite)):
            return rebuild(saved, lambda key, item: self.adopt(child(live, key), item, device))
        fits = live is not None and not why_not(live, saved)
        if not fits or not all(self.is_free(*pair) for pair in pairs(live, saved)):
            return self._reading.new(saved, device)
        for part, stored in pairs(live, saved):
            self._write(part, stored, stored.name)
        return live

    def anew(self, live: Any, saved: Any, path: str) -> Any:
        """The saved value in new tensors, for code that may clear or share its own as it loads."""
        if not isinstance(saved, (Stored, Composite)):
            return rebuild(saved, lambda key, item: self.anew(child(live, key), item, path))
        memory = memory_of(live)
        if not memory:
            return self._reading.new(saved)
        if box_of(live)[0] is not live:
            return self.fill(_frameworks.named("torch").empty_like(live), saved, path)
        if memory.device == HOST:
            return self._reading.new(saved, "cpu")
        if why_not(live, saved) or _frameworks.named("torch").has_room_for_a_copy(live):
            return self._reading.new(saved, live.device)
        if path not in self._crowded:
            self._crowded.add(path)
            warn(f"the GPU is nearly full, so {path} is given its own tensors, refilled, to load")
        return self.adopt(live, saved, live.device)

    # ---- Tensors ----

    def is_free(self, live: Any, stored: Stored) -> bool:
        """Whether no other saved tensor is going into this one."""
        memory = memory_of(live)
        source = (stored.buffer, stored.offset_bytes)
        return not memory or self._adopted.get((memory.device, memory.address), source) == source

    def _write(self, live: Any, stored: Stored, path: str) -> None:
        framework = _frameworks.of_array(live)
        assert framework
        live, offset = box_of(live)
        if 0 in live.shape:
            return
        for part, piece in self._reading.into(live, offset, stored, framework):
            memory = framework.memory_of(part)
            if memory and lies_alike(memory, piece):
                end = memory.address + span(piece.shape, memory.strides) * piece.item_bytes
                source = (piece.rank, piece.buffer, piece.offset_bytes - memory.address)
                self._claims.append((memory.device, memory.address, end, source, path))
        if (memory := framework.memory_of(live)) and stored.span_bytes:
            self._adopted[memory.device, memory.address] = (stored.buffer, stored.offset_bytes)

    def _check_ties(self) -> None:
        """Live tensors that share memory cannot take different values."""
        furthest = None
        for claim in sorted(self._claims):
            device, start, end, source, path = claim
            if furthest and (device, start) < (furthest[0], furthest[2]) and source != furthest[3]:
                self.differs(path, f"is tied to {furthest[4]} here, and not in the snapshot")
            if not furthest or (device, end) > (furthest[0], furthest[2]):
                furthest = claim

    # ---- Objects with a state ----

    def plan_object(self, live: Any, stateful: _frameworks.Stateful, saved: Any, path: str) -> None:
        self._restored.append(live)
        if _frameworks.if_in_use("torch"):
            planner = _frameworks.named("torch_restore").planner_for(live, saved)
            if planner:
                if isinstance(saved, dict):
                    planner(self, live, saved, path)
                else:
                    self.differs(
                        path, f"is {describe(live)} here, and {describe(saved)} in the snapshot"
                    )
                return
        planned = self.anew(stateful.get() if holds_tensors(saved) else None, saved, path)
        self.afterwards(path, lambda: stateful.set(self.finished(planned)))

    def _refuse_if_different(self) -> None:
        for name, used in self._skip.items():
            if not used:
                cut = (".".join(p.split(".")[: name.count(".") + 1]) for p in self._skippable)
                raise UsageError(
                    f"skip names {name!r}, which is in neither the state nor {self._reading.name}"
                    f"{_suggest.hint(name, dict.fromkeys(cut))}. "
                    "Name an entry of the state, or a part of a model or a container"
                )
        if not self._differences:
            return
        lines = self._differences[:_DIFFERENCES_SHOWN]
        if len(self._differences) > len(lines):
            lines.append(f"and {len(self._differences) - len(lines)} more")
        raise MismatchError(
            f"the state does not match {self._reading.name}, so nothing was read from it:\n  "
            + "\n  ".join(lines)
            + "\nBuild it as it was, leave parts out with skip=[...], or use a new location"
        )
