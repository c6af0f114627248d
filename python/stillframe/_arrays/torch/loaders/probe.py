"""Finds out whether a sampler's order depends on something that a resume could not give back."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from stillframe._arrays.torch.loaders import draws

_INDICES_DRAWN = 1 << 18  # to come to the end of a pass, where many samplers count it
_BATCHES_COMPARED = 64


def hides_state(samplers: list[Any], generators: draws.Generators, batch_size: int) -> bool:
    """Makes two passes with the same random numbers. If they agree, it has left no trace."""
    if any(isinstance(sampler, Iterator) for sampler in samplers):  # It would be used up.
        return False
    owners = [sampler for sampler in samplers if hasattr(sampler, "__dict__")]
    built = [(owner, dict(vars(owner))) for owner in owners]

    def set_back(owner: Any, attributes: dict[str, Any]) -> None:
        vars(owner).clear()
        vars(owner).update(attributes)

    try:
        with draws.undone(generators):
            batches = iter(samplers[0])
            first = _argument(batches)
            deque(islice(batches, _INDICES_DRAWN // batch_size), maxlen=0)
            del batches
        for owner, attributes in built:
            if hasattr(owner, "set_epoch"):  # The loop tells it what it would have counted.
                set_back(owner, attributes)
        with draws.undone(generators):
            return first != _argument(iter(samplers[0]))
    except Exception:  # It needs something that the loop has yet to give it, or will fail there.
        return False
    finally:
        for owner, attributes in built:
            set_back(owner, attributes)


def _argument(batches: Iterator[Any]) -> list[Any]:
    return list(map(_plain, islice(batches, _BATCHES_COMPARED)))


def _plain(index: Any) -> Any:
    if isinstance(index, (list, tuple)):
        return list(map(_plain, index))
    if hasattr(index, "tolist"):
        return index.tolist()
    return index if isinstance(index, (int, str)) else None
