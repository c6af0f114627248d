"""What each step() notes, so that a clean end can store that step as step() would have.

An evaluation after the last step draws random numbers, and a loop that ends moves its loader on.
So all that is small is copied. The weights are too large for that, and are only watched.
"""

import copy
import math
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

from stillframe._arrays import backends
from stillframe._binding.errors import warn
from stillframe._core.extra import Sample
from stillframe._core.outlines import Outlines
from stillframe._core.stand_ins import PLAIN, Later, Start
from stillframe._tree.decode import rebuild
from stillframe._tree.encode import MAX_DEPTH
from stillframe._tree.matching import contents, with_contents

_DICTS = {dict, OrderedDict, defaultdict, Counter}
_SEQUENCES = {list, tuple, deque}

_COPIED_BYTES = 2**16
_FEW_BYTES = 64
# An entry that rests still has its containers copied, if they have so few items and objects.
_FEW_ITEMS, _FEW_OBJECTS = 1024, 64
# An entry that was slow to copy so many times in a row rests, and so takes at most that share.
_SLOW_SECONDS, _SLOW_SHARE, _SLOW_TIMES = 0.001, 0.01, 3
# No entry of the state can have these names. The large values of `extra` rest without the others.
_EXTRA, _LARGE_EXTRA = (), frozenset[str]()
_EXTRA_KEYS = 64  # in one with more, the large values are not set apart


class _Walk:
    """One entry of the state: its weights, and a copy of the rest.

    Without `copies`, that leaves out its objects' states and its long containers.
    """

    def __init__(
        self, value: Any, copies: bool, outlines: Outlines, is_extra: bool = False
    ) -> None:
        self.copies, self.is_extra = copies, is_extra
        self.arrays: list[Any] = []  # those that the copy stands in for
        self.weights: dict[str, list[Any]] = {}  # by framework
        self.groups: list[tuple[dict[str, Any], dict[str, Any]]] = []  # live, and as they are now
        self.models: list[Any] = []  # the outlines of its modules
        self.starts: list[Start] = []
        self._outlines = outlines
        self._training: Any = backends.training_in_use()
        self.copy = self._visit(value, 0, False)

    def _visit(self, value: Any, depth: int, in_object: bool) -> Any:
        kind = type(value)
        if kind in PLAIN or depth > MAX_DEPTH:
            return value
        if kind in _DICTS or kind in _SEQUENCES:
            return self._visit_items(value, depth + 1, in_object)
        if kind in (set, bytearray):
            return value.copy() if self.copies or len(value) <= _FEW_ITEMS else value
        if framework := backends.of_array(value):
            return self._visit_array(value, framework.NAME, in_object)
        if self._watch(value):
            for group in getattr(value, "param_groups", ()) if self.copies else ():
                options = {key: item for key, item in group.items() if key != "params"}
                self.groups.append((group, self._visit(options, depth + 1, True)))
            return value
        if self.copies and self._training and (scale := self._training.copy_of_scale(value)):
            self.groups.append((vars(value), scale))
            return value
        if self.copies and (read := self._reader_of(value)):
            return self._visit(read(), depth + 1, True)
        if (items := contents(value)) is not None:
            copied = self._visit_items(items, depth + 1, in_object)
            return value if isinstance(copied, Start) else with_contents(value, copied)
        for attribute in getattr(value, "__dict__", {}).values():
            self._watch(attribute)
        return value

    def _visit_items(self, container: Any, depth: int, in_object: bool) -> Any:
        is_dict = isinstance(container, dict)
        items = container.values() if is_dict else container
        if not self.copies and (start := self._start_if_long(container, items, depth)):
            return start
        if set(map(type, items)) <= PLAIN:
            return copy.copy(container)
        visited = [self._visit(item, depth, in_object) for item in items]
        if not is_dict:
            return (
                deque(visited, container.maxlen)
                if type(container) is deque
                else type(container)(visited)
            )
        copied = copy.copy(container)
        for key, item in zip(container, visited, strict=True):
            copied[key] = item
        return copied

    def _start_if_long(self, container: Any, items: Any, depth: int) -> Start | None:
        """Watches the weights among its first items, too."""
        first, most = list(islice(items, _FEW_ITEMS)), max(_FEW_OBJECTS // depth**2, 1)
        is_plain = set(map(type, first)) <= PLAIN
        objects = [] if is_plain else [item for item in first if type(item) not in PLAIN]
        if len(items) <= _FEW_ITEMS and len(objects) <= most:
            return None
        arrays, starts = len(self.arrays), len(self.starts)
        for item in objects[:most]:
            self._visit(item, depth, False)
        del self.starts[starts:]
        later = self._look_up_later(container) if len(self.arrays) > arrays else None
        self.starts.append(Start(container, later))
        return self.starts[-1]

    def _visit_array(self, array: Any, framework: str, in_object: bool) -> Any:
        """An object's counters, generators and permutations are no weights, nor is `extra`."""
        backend = backends.named(framework)
        if self.is_extra and array.ndim == 0:
            return backend.copy_of(array) if self.copies else array
        if not in_object or backend.may_be_weights(array, _FEW_BYTES):
            self.weights.setdefault(framework, []).append(array)
        elif array.nbytes <= _COPIED_BYTES:
            return backend.copy_of(array)
        return self._look_up_later(array)

    def _look_up_later(self, value: Any) -> Later:
        later = Later(self.arrays)
        self.arrays.append(value)
        return later

    def _watch(self, value: Any) -> bool:
        """Returns whether it is a module or an optimizer."""
        tensors = self._training.weights_of(value, self._outlines) if self._training else None
        if tensors:
            self.weights.setdefault("torch", []).extend(tensors)
        if tensors is not None and (outline := self._training.outline_of(value, self._outlines)):
            self.models.append(outline)
            for metric in outline.metrics.values() if self.copies else ():
                self.groups.append((vars(metric), self._training.copy_of_metric(metric)))
        return tensors is not None

    def detector(self, framework: str) -> Any:
        weights, kind = (
            self.weights[framework],
            backends.named(framework).ChangeDetector,
        )
        if framework == "torch" and self.models and len(self.models[0].trained) == len(weights):
            return kind(weights, self.models[0].trained)
        return kind(weights)

    def _reader_of(self, value: Any) -> Callable[[], Any] | None:
        stateful = backends.stateful(value)
        if stateful and self._training:
            reader: Callable[[], Any] | None = self._training.reader_of(value, stateful.get)
            return reader
        return stateful.get if stateful else None


def _with_starts(value: Any) -> Any:
    """A walk's copy, with containers in place of what stands for them."""
    if isinstance(value, Start):
        return value.container()
    if type(value) in _DICTS or type(value) in _SEQUENCES:
        return rebuild(value, lambda _, item: _with_starts(item))
    items = contents(value)
    return value if items is None else with_contents(value, _with_starts(items))


class _Entry:
    def __init__(self, walk: _Walk) -> None:
        self.copies, self.copy, self.groups = walk.copies, walk.copy, walk.groups
        self.starts, self._is_extra = walk.starts, walk.is_extra
        self._detectors = {name: walk.detector(name) for name in walk.weights}
        self._arrays, self._array_count = walk.arrays, len(walk.arrays)
        self._arrays.clear()
        self.buffers = [model.buffers for model in walk.models if model.buffers.copy()]
        self.flags = [(model, model.trained, model.modes) for model in walk.models]

    def has_moved(self, value: Any, outlines: Outlines) -> bool:
        """If not, the copy can be stored."""
        if not self._detectors and not self._array_count:
            return False
        now = _Walk(value, self.copies, outlines, self._is_extra)
        self._arrays[:] = now.arrays
        return len(now.arrays) != self._array_count or not all(
            detector.finds_unchanged(now.weights.get(name, []))
            for name, detector in self._detectors.items()
        )


class LastStep:
    def __init__(self, outlines: Outlines) -> None:
        self.step: int | None = None
        self.random: Any = None
        self.among_ranks = False
        self._entries: dict[Any, _Entry] = {}
        self._large: dict[Any, Any] = {}  # those values
        self._slow_times: dict[Any, int] = {}
        self._rests_until: dict[Any, float] = {}
        self._outlines = outlines
        self._noted_at = time.perf_counter()

    @staticmethod
    def warm_up(state: Mapping[str, Any]) -> None:
        """Loads the kernel that copies buffers, which waits for the GPU as step() must not."""
        for value in state.values():
            _Entry(_Walk(value, False, Outlines()))

    def note(self, step: int, state: Mapping[str, Any], extra: Any, random: Any) -> None:
        limit = max(_SLOW_SECONDS, _SLOW_SHARE * (time.perf_counter() - self._noted_at))
        self.forget()
        if type(extra) is dict and len(extra) <= _EXTRA_KEYS:
            self._large = {key: value for key, value in extra.items() if Sample(value).is_large}
        parts = self._parts(state, extra)
        self._entries = {name: self._note(name, value, limit) for name, value in parts.items()}
        self.step, self.random, self._noted_at = step, random, time.perf_counter()

    def forget(self) -> None:
        self.step, self._entries, self._large = None, {}, {}

    def _parts(self, state: Mapping[str, Any], extra: Any) -> dict[Any, Any]:
        if not self._large:
            return {**state, _EXTRA: extra}
        small = extra | dict.fromkeys(self._large) if type(extra) is dict else extra
        return {**state, _EXTRA: small, _LARGE_EXTRA: self._large}

    def _walk(self, name: Any, value: Any, *, copies: bool) -> _Walk:
        return _Walk(value, copies, self._outlines, name in (_EXTRA, _LARGE_EXTRA))

    def _note(self, name: Any, value: Any, limit_seconds: float) -> _Entry:
        is_new, since = name not in self._slow_times, time.perf_counter()
        walk = None if since < self._rests_until.get(name, 0) else self._copy(name, value, is_new)
        if not walk:
            return _Entry(self._walk(name, value, copies=False))
        seconds = time.perf_counter() - since
        self._slow_times[name] = self._slow_times.get(name, 0) + 1 if seconds > limit_seconds else 0
        if self._slow_times[name] >= _SLOW_TIMES:
            self._rests_until[name] = since + seconds / _SLOW_SHARE
        return _Entry(walk)

    def _copy(self, name: Any, value: Any, is_new: bool) -> _Walk | None:
        """Each rank times its own copies, so none may go on with one that needs the others."""
        training = backends.training() if self.among_ranks and is_new else None
        collectives = training and training.collectives_so_far()
        # A step that takes no snapshot need not fail because a state cannot be read just now.
        with suppress(Exception):
            walk = self._walk(name, value, copies=True)
            if not training or training.collectives_so_far() == collectives:
                return walk
        self._rests_until[name] = math.inf
        return None

    def what_has_moved(self, state: Mapping[str, Any], extra: Any) -> str | None:
        """The name of an entry whose weights are no longer those of the step, or None."""
        if training := backends.training_in_use():
            training.reshard(self._outlines)
        live = self._parts(state, extra)
        for name in [*self._entries, *live.keys() - self._entries.keys()]:
            entry = self._entries.get(name)
            if not entry or name not in live or entry.has_moved(live[name], self._outlines):
                return name or "extra"
        return None

    @contextmanager
    def as_it_was(self, state: Mapping[str, Any], extra: Any) -> Iterator[tuple[Any, Any]]:
        """After what_has_moved(): the state and `extra`, with buffers and options set back."""
        noted = {
            name: _with_starts(entry.copy) if entry.starts else entry.copy
            for name, entry in self._entries.items()
        }
        with ExitStack() as undoing:
            for name, entry in self._entries.items():
                if not all(start.is_intact() for start in entry.starts):
                    warn(
                        f"step {self.step} is stored with later values in {name or 'extra'}: a "
                        "container there was too long to copy at each step, and has changed since. "
                        "Call save() before the change"
                    )
                for buffers in entry.buffers:
                    undoing.enter_context(buffers.set_back())
                for model, trained, modes in entry.flags:
                    undoing.enter_context(model.set_back(trained, modes))
                for group, options in entry.groups:
                    undoing.callback(group.update, dict(group))
                    group.update(options)
            extra = noted.pop(_EXTRA, extra)
            if (large := noted.pop(_LARGE_EXTRA, None)) and type(extra) is dict:
                extra = extra | large
            yield {**state, **noted}, extra
