"""What an iterable dataset with a state needs after torchdata has given it that state."""

import copy
import inspect
from typing import Any

from stillframe._arrays import backends
from stillframe._arrays.torch.loaders import draws

_NOTHING = object()


def has_state(saved: dict[str, Any]) -> bool:
    """`saved` is torchdata's state of a worker, or of a loader that has none."""
    iterator = (saved["fetcher_state"] or {}).get("dataset_iter_state")
    return saved["dataset_state"] is not None or iterator is not None


def dataset_state(fetcher: Any, saved: dict[str, Any]) -> Any:
    is_own_iterator = fetcher.dataset_iter is fetcher.dataset
    state = saved["fetcher_state"]["dataset_iter_state"] if is_own_iterator else None
    return saved["dataset_state"] if state is None else state


def keep_ended(fetcher: Any, state: Any) -> None:
    """torchdata asks a finished worker for more, which a dataset that has rewound would give."""
    # The request is still made, since a dataset may heed its loaded state only then.
    if next(fetcher.dataset_iter, _NOTHING) is not _NOTHING and state is not None:
        fetcher.dataset.load_state_dict(copy.deepcopy(state))
    fetcher.ended = True


def shuffles_with(fetcher: Any, state: Any, generators: draws.Generators) -> set[str]:
    """The generators that a lazy __iter__ draws from each time that it starts.

    Those must be as at the pass's start, or the position would be one in another order. They show
    in that a sample costs more numbers after a fresh start than after the sample before.
    """
    dataset = fetcher.dataset
    if not inspect.isgenerator(fetcher.dataset_iter) or not backends.stateful(dataset):
        return set()

    def started_at(position: Any) -> Any:
        dataset.load_state_dict(copy.deepcopy(position))
        return iter(dataset)

    with draws.undone(generators):
        samples, going_on = fetcher.dataset_iter, draws.read(generators)
        if next(samples, _NOTHING) is not _NOTHING:
            second = copy.deepcopy(dataset.state_dict())
            with draws.undone(generators):
                next(samples, None)
                going_on = draws.read(generators)
            samples.close()
            next(started_at(second), None)
        restarted = draws.read(generators)
        fetcher.dataset_iter = started_at(state)
    return {name for name in generators if going_on[name] != restarted[name]}
