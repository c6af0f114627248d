"""The random state of a loader's workers, which PyTorch seeds and then never asks for.

A worker hangs the states that have changed on the number of each batch that it sends. The loader
takes that for a plain number, and so neither the batch nor the dataset is wrapped.
"""

import copy
import inspect
from collections import Counter, deque
from collections.abc import Callable, Mapping
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import _DatasetKind, get_worker_info
from torch.utils.data._utils.worker import _IterableDatasetStopIteration, _ResumeIteration

from stillframe._arrays.torch.loaders import draws, streams

_ENDED = "ended"  # among a worker's states, once its share of a stream has run out


class _Number(int):
    states: dict[str, str]


class _Worker:
    """Runs in the worker. It begins with `start`, and takes on `now` at task `first_task`."""

    def __init__(self, start: dict[str, str], now: dict[str, str], first_task: float) -> None:
        self._start, self._first_task = start, first_task
        self._now: dict[str, str] | None = now
        self._fetcher: Any = None

    def __call__(self, loop: Callable[..., None], arguments: dict[str, Any]) -> None:
        tasks, results = arguments["index_queue"], arguments["data_queue"]
        self._id, self._own_init = arguments["worker_id"], arguments["init_fn"]
        self._own_get, self._own_put = tasks.get, results.put
        self._collate = arguments["collate_fn"]
        self._own_create = _DatasetKind.create_fetcher
        self._saved = copy.deepcopy(arguments.get("worker_state"))
        self._generators: draws.Generators = {}
        self._sent: dict[str, Any] = {}
        tasks.get, results.put = self._get, self._put
        loop(**arguments | {"init_fn": self._init})

    def _init(self, worker: int) -> None:
        if self._own_init:
            self._own_init(worker)
        self._dataset = getattr(get_worker_info(), "dataset", None)
        own = draws.generators_in({"dataset": self._dataset, "collate": self._collate})
        self._generators = own | draws.global_generators()
        draws.write(self._generators, self._start)
        self._sent = draws.read(self._generators)
        _DatasetKind.create_fetcher = self._create_fetcher  # type: ignore[method-assign]

    def _create_fetcher(self, kind: int, dataset: Any, *others: Any) -> Any:
        fetcher = self._own_create(kind, dataset, *others)  # type: ignore[no-untyped-call]
        if dataset is self._dataset:
            self._fetcher = fetcher
        return fetcher

    def _get(self, *arguments: Any, **options: Any) -> Any:
        task = self._own_get(*arguments, **options)
        is_due = type(task) is tuple and task[0] >= self._first_task
        if self._now is not None and (is_due or isinstance(task, _ResumeIteration)):
            now, self._now = self._now, None
            if now:
                self._go_on(now)
        return task

    def _go_on(self, now: dict[str, str]) -> None:
        generators, fetcher = self._generators, self._fetcher
        if self._saved and hasattr(fetcher, "dataset_iter"):
            state = streams.dataset_state(fetcher, self._saved)
            if _ENDED in now:
                streams.keep_ended(fetcher, state)
            else:
                again = streams.shuffles_with(fetcher, state, generators)
                generators = {name: generators[name] for name in generators.keys() - again}
        draws.write(generators, now)

    def _put(self, result: tuple[Any, Any]) -> None:
        number, data = result
        if type(number) is int and self._now is None:
            states = draws.read(self._generators)
            changed = {n: draws.as_text(s) for n, s in states.items() if s != self._sent[n]}
            if _is_stop(data) or getattr(self._fetcher, "ended", False):
                changed[_ENDED] = ""
            if changed:
                number, self._sent = _Number(number), states
                number.states = {f"{self._id} {name}": text for name, text in changed.items()}
        self._own_put((number, data))


def _is_stop(data: Any) -> bool:
    """torchdata sends the data with two more values."""
    first = data[0] if type(data) is tuple and data else data
    return isinstance(first, _IterableDatasetStopIteration)


class Workers(BaseContext):
    """Stands in for a loader's multiprocessing context, and then for its queue of results."""

    def __init__(self, loader: Any, saved: Mapping[str, Any], first_task: float) -> None:
        self._context = loader.multiprocessing_context or torch.multiprocessing
        vars(self).update(Queue=self._context.Queue, Event=self._context.Event)
        self._first_task = first_task
        self.seed: int | None = saved.get("seed")
        # Each is replaced, and never changed. It lacks the states that are still as seeded.
        self.start: dict[str, str] = saved.get("start", {})  # as the pass began
        self.now: dict[str, str] = saved.get("now", {})  # what the batches taken have changed
        self.before = self.now  # the same, one batch earlier
        self._arrived = self.start | self.now
        self._untaken: list[_Number] = []
        self._early: deque[Any] = deque()

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        arguments = inspect.signature(target).bind(*args).arguments
        if self.seed is None:
            self.seed = arguments["base_seed"]
        start, now = (draws.under(arguments["worker_id"], s) for s in (self.start, self.now))
        worker = _Worker(start, now, self._first_task)
        return self._context.Process(
            target=worker, args=(target, dict(arguments, base_seed=self.seed))
        )

    def attach(self, iterator: Any) -> None:
        self._results, iterator._data_queue = iterator._data_queue, self
        iterator._base_seed = self.seed

    def get(self, timeout: float | None = None) -> Any:
        if self._early:
            return self._early.popleft()
        result = self._results.get(timeout=timeout)
        if type(result[0]) is _Number:
            self._untaken.append(result[0])
            self._arrived = self._arrived | result[0].states
        return result

    def take(self, tasks: int) -> None:
        """The loop has been given the results of so many."""
        self.before = self.now
        for number in self._untaken:
            if number < tasks:
                self.now = self.now | number.states
        self._untaken = [number for number in self._untaken if number >= tasks]

    def begin_again(self) -> None:
        """Once persistent workers have answered all the tasks of the pass before."""
        self.start, self.now, self.before, self._untaken = self._at_rest(), {}, {}, []

    def settled(self, iterator: Any) -> dict[str, str]:
        """What the next pass will begin with. It waits for the batches that are under way."""
        tasks = iterator._task_info
        owed = Counter(task[0] for task in tasks.values() if len(task) == 1)
        received, self._early = self._early, deque()
        early = list(received)
        try:
            while any(n > 0 and iterator._workers_status[worker] for worker, n in owed.items()):
                if not early:
                    received.append(iterator._get_data())
                number, data = early.pop(0) if early else received[-1]
                worker = tasks[number][0]
                owed[worker] = 0 if _is_stop(data) else owed[worker] - 1
        finally:
            self._early = received
        return self._at_rest()

    def _at_rest(self) -> dict[str, str]:
        return {key: text for key, text in self._arrived.items() if text}
