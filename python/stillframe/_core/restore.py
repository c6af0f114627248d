"""Matches a live state with a snapshot, and refuses before anything is overwritten."""

from collections.abc import Callable
from typing import Any

from stillframe._arrays import backends
from stillframe._arrays.backends import Stateful
from stillframe._binding.errors import Error, MismatchError, note, warn
from stillframe._binding.native import HOST
from stillframe._binding.table import span
from stillframe._core import random_state
from stillframe._core.containers import Containers
from stillframe._core.reader import Reading, lies_alike
from stillframe._core.saved_optimizers import record_of
from stillframe._tree.decode import Composite, Stored, rebuild
from stillframe._tree.matching import (
    at,
    box_of,
    child,
    describe,
    has_other_indices,
    holds_tensors,
    memory_of,
    pairs,
    why_not,
)
from stillframe._tree.skip import Skip
from stillframe._tree.three_way import Change, edited

_DIFFERENCES_SHOWN = 20
RANDOM = "random"


class Restore:
    """Plans when it is made. After the read, apply() hands the values to their owners."""

    def __init__(
        self,
        reading: Reading,
        state: dict[str, Any],
        skip: list[str],
        script: Any = None,
        *,
        resumes: bool = True,
        can_skip: bool = True,
    ) -> None:
        """Unless it `resumes`, it takes only the named entries' values, for a run that is new."""
        self.reading = reading
        self._skip, self._can_skip = Skip(skip), can_skip
        self._skipped: list[Any] = []
        self._restored: list[Any] = []  # the live tensors and objects
        self._objects: dict[str, tuple[Any, Any]] = {}  # by path: each one, and its saved state
        self._differences: list[str] = []
        self._conflicts: list[str] = []
        self._afterwards: list[tuple[str, Callable[[], Any]]] = []
        self._finally: list[tuple[str, Callable[[], Any]]] = []
        self._claims: list[tuple[int, int, int, tuple[int, ...], str]] = []
        self._adopted: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._crowded: set[str] = set()
        self._script = script
        self._waiting: list[tuple[Any, Stateful, str]] = []
        self.step, self.extra = reading.step, reading.new(reading.extra)
        self.finished, self.peek, self.beside = reading.finished, reading.peek, reading.beside
        self.resumes, self.has_own_part = resumes, reading.has_own_part
        self.gradient_orders = (reading.random or {}).get("ddp", {})
        self.changes: list[str] = []  # what the script has changed
        # What the script's record says, for the optimizers and schedulers:
        self.parameters: dict[str, Any] = {}  # the live ones, by path
        self.as_before: set[str] = set()  # the optimizers that it gives the same parameters
        self.switched: dict[int, Any] = {}  # the parameters that it has frozen or unfrozen
        self.edits: dict[str, list[Change]] = {}

        saved = self._saved = reading.state if isinstance(reading.state, dict) else {}
        containers = Containers(self, reading)
        for name, live in state.items():
            if live is None or self.skips(name, live):
                continue
            if name not in saved:
                self.differs(name, "is not in the snapshot")
            elif containers.merge(live, saved[name], name) is not live:
                self.differs_in_kind(name, live, saved[name])
        self.unused = [
            str(name)
            for name, value in saved.items()
            if value is not None and state.get(name) is None and not self.skips(str(name))
        ]
        if script:
            script.plan(self, reading.built, reading.beside)
        for live, stateful, path in self._waiting:
            self._plan_object(live, stateful, self.saved_at(path), path)
        # A new rank that took another's random state would draw the same numbers as that one.
        self._restore_random = not self.skips(RANDOM) and reading.has_own_part and resumes
        self._check_ties()
        self._skip.check(saved, reading.name)
        self.refuse_if_different()

    def apply(self) -> None:
        # First, because an object may load gradients.
        if training := backends.training_in_use():
            training.forget_unfinished_step(self._restored, self._skipped)
        for path, action in (*self._afterwards, *self._finally):
            try:
                action()
            except Exception as error:
                raise Error(
                    f"cannot restore {path} from {self.reading.name}: {error!r}. The state is "
                    f"partly restored; fix that, or pass skip=[{path!r}]"
                ) from error
        self._afterwards.clear()
        self._finally.clear()
        if self.unused and self.resumes:
            warn(
                f"{self.reading.name} also holds {', '.join(self.unused)}, which the state lacks "
                "or has as None"
            )
        # Last, because loading may draw random numbers.
        if self._restore_random:
            random_state.set_state(self.reading.random)

    def log_changes(self) -> None:
        for change in self.changes:
            (warn if self.reading.rank == 0 else note)(change)

    # ---- For the frameworks' planners too ----

    def differs(self, path: str, how: str) -> None:
        self._differences.append(f"{path} {how}")

    def differs_in_kind(self, path: str, live: Any, saved: Any) -> None:
        self.differs(path, f"is {describe(live)} here, and {describe(saved)} in the snapshot")

    def afterwards(self, path: str, action: Callable[[], Any]) -> None:
        self._afterwards.append((path, action))

    def first_do(self, path: str, action: Callable[[], Any]) -> None:
        self._afterwards.insert(0, (path, action))

    def finally_do(self, path: str, action: Callable[[], Any]) -> None:
        """Once every object has loaded its state."""
        self._finally.append((path, action))

    def say(self, change: str) -> None:
        self.changes.append(f"in resuming {self.reading.name}, {change}")

    def conflicts(
        self,
        how: str,
        path: str | None,
        remedy: str = "Build it as before, and change it as training runs",
    ) -> None:
        keep = f", or take the script's side once with skip=[{path!r}]"
        keep = keep if path and self._can_skip else ""
        self._conflicts.append(f"{how}. {remedy}{keep}")

    def restores(self, path: str) -> bool:
        """Whether an object of the state is being restored from that path."""
        return path in self._objects

    def covers(self, path: str, live: Any) -> bool:
        """Whether that object is being restored from that path."""
        found = self._objects.get(path, (None,))[0]
        return live is not None and backends.training().unwrapped(found) is live

    def as_script_says(self, saved: Any, path: str) -> Any:
        return self._script.config(self, self.reading.built, saved, path) if self._script else saved

    def saved_at(self, path: str) -> Any:
        return self._objects[path][1] if path in self._objects else at(self._saved, path)

    def optimizer_record(self, path: str) -> tuple[str | None, list[Stored | None]]:
        """The saved optimizer's class, and its parameters where the snapshot holds them."""
        record, tensors = record_of(self.reading.optimizers, path), self.reading.tensors
        if not record:
            return None, []
        return record["class"], [
            None if row is None else tensors[row] for row in record["parameters"]
        ]

    def skips(self, path: str, live: Any = None) -> bool:
        if is_skipped := self._skip.take(path):
            self._skipped.append(live)
        return is_skipped

    def leaves(self, path: str) -> bool:
        """The same for what goes with a path, and may not be named itself."""
        return self._skip.covers(path)

    def spliced(self, live: Any, saved: Any, path: str) -> Any:
        return self._skip.spliced(live, saved, path)

    def fill(self, live: Any, saved: Any, path: str) -> Any:
        """The live tensor takes the saved values, or that is a difference."""
        training = backends.training_in_use()
        if shard := training and training.shard_of(live):
            self._restored.append(live)
            self.fill_shard(shard, saved, path)
            return live
        problem = why_not(live, saved)
        if problem and has_other_indices(live, saved):
            self._restored.append(live)
            loaded, overwrite = self.reading.new(saved, live.device), backends.training().overwrite
            self.afterwards(path, lambda: overwrite(live, self.finished(loaded)))
        elif problem:
            self.differs(path, problem)
        else:
            self._restored.append(live)
            if isinstance(saved, Stored) and getattr(live, "requires_grad", False):
                self.parameters[saved.name] = live
            for part, stored in pairs(live, saved):
                self._write(part, stored, path)
        return live

    def fill_shard(self, shard: Any, saved: Any, path: str) -> None:
        """The same for a rank's range of a flattened tensor."""
        ours = f"{shard.dtype_name}{list(shard.shape)}"
        if not isinstance(saved, Stored) or ours != describe(saved):
            self.differs(path, f"is {ours} here, and {describe(saved)} in the snapshot")
            return
        for part, offset in shard.parts():
            self._write_box(part, offset, saved, path)

    def adopt(self, live: Any, saved: Any, device: Any = None) -> Any:
        """The saved value, for load_state_dict(): in the live tensors where they fit."""
        if device is not None and hasattr(saved, "is_cuda"):  # A framework has read it already.
            return saved.to(device)
        if not isinstance(saved, (Stored, Composite)):
            return rebuild(saved, lambda key, item: self.adopt(child(live, key), item, device))
        fits = live is not None and not why_not(live, saved)
        if not fits or not all(self.is_free(*pair) for pair in pairs(live, saved)):
            return self.reading.new(saved, device)
        for part, stored in pairs(live, saved):
            self._write(part, stored, stored.name)
        return live

    def anew(self, live: Any, saved: Any, path: str) -> Any:
        """The saved value in new tensors, for code that may clear or share its own as it loads."""
        if not isinstance(saved, (Stored, Composite)):
            return rebuild(saved, lambda key, item: self.anew(child(live, key), item, path))
        memory = memory_of(live)
        if not memory:
            return self.reading.new(saved)
        if box_of(live)[0] is not live:
            return self.fill(backends.training().empty_like(live), saved, path)
        if memory.device == HOST:
            return self.reading.new(saved, "cpu")
        if why_not(live, saved) or backends.training().has_room_for_a_copy(live):
            return self.reading.new(saved, live.device)
        if path not in self._crowded:
            self._crowded.add(path)
            warn(f"the GPU is nearly full, so {path} is given its own tensors, refilled, to load")
        return self.adopt(live, saved, live.device)

    # ---- Tensors ----

    def is_free(self, live: Any, stored: Stored) -> bool:
        """Whether no other saved tensor is going into this one."""
        memory = memory_of(live)
        source = (stored.rank, stored.buffer, stored.offset_bytes)
        return not memory or self._adopted.get((memory.device, memory.address), source) == source

    def _write(self, live: Any, stored: Stored, path: str) -> None:
        self._write_box(*box_of(live), stored, path)

    def _write_box(self, live: Any, offset: tuple[int, ...], stored: Stored, path: str) -> None:
        framework = backends.of_array(live)
        assert framework
        if 0 in live.shape:
            return
        whole = framework.memory_of(live)
        for part, piece in self.reading.into(live, offset, stored, framework):
            memory = whole if part is live else framework.memory_of(part)
            if memory and lies_alike(memory, piece):
                end = memory.address + span(piece.shape, memory.strides) * piece.item_bytes
                source = (piece.rank, piece.buffer, piece.offset_bytes - memory.address)
                self._claims.append((memory.device, memory.address, end, source, path))
        if whole and stored.span_bytes:
            place = whole.device, whole.address
            self._adopted[place] = stored.rank, stored.buffer, stored.offset_bytes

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

    def plan_object(self, live: Any, stateful: Stateful, saved: Any, path: str) -> None:
        self._restored.append(live)
        training = backends.training_in_use()
        if self._skip.reaches_into(path) and not (training and training.skips_by_name(live)):
            saved = self.spliced(stateful.get(), saved, path)
        saved = self.as_script_says(saved, path)
        self._objects[path] = live, saved
        # They depend on the models, and on each other.
        if hasattr(live, "param_groups") or (self._script and self._script.is_scheduler(path)):
            self._waiting.append((live, stateful, path))
        else:
            self._plan_object(live, stateful, saved, path)

    def _plan_object(self, live: Any, stateful: Stateful, saved: Any, path: str) -> None:
        training = backends.training_in_use()
        if planner := training and training.planner_for(live, saved):
            if isinstance(saved, dict):
                planner(self, live, saved, path)
            else:
                self.differs_in_kind(path, live, saved)
            return
        for change in () if hasattr(live, "param_groups") else self.edits.get(path, ()):
            saved = edited(saved, change.keys, change.now)
        planned = self.anew(stateful.get() if holds_tensors(saved) else None, saved, path)
        self.afterwards(path, lambda: stateful.set(self.finished(planned)))

    def refuse_if_different(self) -> None:
        if self._conflicts and not self._differences:
            raise MismatchError(
                f"cannot resume {self.reading.name}: {self._conflicts[0]}, or start over "
                + ("with fresh=True" if self._can_skip else "in a new location")
            )
        if not self._differences:
            return
        lines = self._differences[:_DIFFERENCES_SHOWN]
        if len(self._differences) > len(lines):
            lines.append(f"and {len(self._differences) - len(lines)} more")
        raise MismatchError(
            f"the state does not match {self.reading.name}, so nothing was read from it:\n  "
            + "\n  ".join(lines)
            + "\nBuild it as it was, "
            + "leave parts out with skip=[...], " * self._can_skip
            + "or use a new location"
        )
