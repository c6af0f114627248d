"""The position of a data loader, with the random numbers that making its iterator draws.

torchdata's state_dict() makes an iterator if there is none, and its load_state_dict() leaves one to
be made later. Either draws numbers that an undisturbed run does not. See docs/data.md.
"""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from . import _frameworks, _random
from ._encode import Encoder, Handler
from ._errors import unstorable, warn

if TYPE_CHECKING:
    from ._restore import Restore

_OURS = "stillframe"  # the key, beside the loader's own, for what torchdata leaves out
_FORGETFUL_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def _is_torchdatas(kind: type, module: str, name: str) -> bool:
    found = sys.modules.get(f"torchdata.stateful_dataloader.{module}")
    return issubclass(kind, getattr(found, name, ()))


def is_stateful_loader(kind: type) -> bool:
    return _is_torchdatas(kind, "stateful_dataloader", "StatefulDataLoader")


def _samplers(loader: Any) -> Iterator[Any]:
    """From the outermost to the one that it wraps in the end."""
    sampler, seen = loader._index_sampler, set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def generators_of(loader: Any) -> dict[str, _frameworks.Stateful]:
    """They shuffle the epochs to come, and torchdata keeps only what shuffled this one."""
    owners = {"loader": loader} | {f"sampler{n}": s for n, s in enumerate(_samplers(loader))}
    return {
        name: generator
        for name, owner in owners.items()
        if (generator := _frameworks.stateful(getattr(owner, "generator", None)))
    }


# ---- Saving ----


def handler_for(kind: type) -> Handler | None:
    if is_stateful_loader(kind):
        return _encode_loader
    if issubclass(kind, DataLoader) and not hasattr(kind, "state_dict"):
        return _refuse_loader
    return None


def _refuse_loader(encoder: Encoder, loader: Any, path: str, depth: int) -> Any:
    raise unstorable(
        path,
        "a DataLoader does not know its position. Use StatefulDataLoader, from "
        "torchdata.stateful_dataloader",
    )


def _encode_loader(encoder: Encoder, loader: Any, path: str, depth: int) -> Any:
    if encoder.rehearsal:
        warn_of_forgetful_samplers(loader, path)
        return None
    return encoder.encode(state_of(loader), path, depth + 1)


def state_of(loader: Any) -> dict[str, Any]:
    ours = {
        "workers": loader.num_workers,
        "generators": {name: generator.get() for name, generator in generators_of(loader).items()},
    }
    return {**_position(loader), _OURS: ours}


def warn_of_forgetful_samplers(loader: Any, path: str) -> None:
    for sampler in _samplers(loader):
        if type(sampler) in _FORGETFUL_SAMPLERS and sampler.generator is None:
            warn(
                f"{path} has PyTorch's {type(sampler).__name__}, which forgets its order, so an "
                "epoch that is resumed will repeat some samples and miss others. Use shuffle=True, "
                "or give the sampler a generator and seed that before each epoch"
            )


def _position(loader: Any) -> Any:
    if loader._iterator is not None:
        return loader.state_dict()
    # A stand-in, so that none is made and a subclass still adds what is its own.
    loader._iterator = SimpleNamespace(state_dict=lambda: dict(loader.next_iter_state or {}))
    try:
        return loader.state_dict()
    finally:
        loader._iterator = None


# ---- Restoring ----


def plan_loader(restore: "Restore", loader: Any, saved: dict[Any, Any], path: str) -> None:
    planned = restore.adopt(None, saved)
    if not is_stateful_loader(type(loader)):
        restore.afterwards(path, lambda: _load_other(loader, restore.finished(planned)))
        return
    if ours := saved.get(_OURS):
        if len(saved) > 1 and ours["workers"] != loader.num_workers:
            restore.differs(
                path,
                f"has {loader.num_workers} workers here, and {ours['workers']} in the snapshot",
            )
        if ours["generators"].keys() != generators_of(loader).keys():
            restore.differs(path, "differs from the snapshot's in shuffle= or generator=")
    restore.afterwards(path, lambda: load_position(loader, dict(restore.finished(planned))))


def _load_other(loader: Any, position: Any) -> None:
    loader.load_state_dict(position)
    # A wrapper of torchdata's makes the iterator now, before the random state is restored.
    loader.state_dict()


def load_position(loader: Any, position: dict[Any, Any]) -> None:
    generator_states = position.pop(_OURS, {}).get("generators", {})
    vars(loader).pop("_get_iterator", None)
    loader.next_iter_state = None
    loader.load_state_dict(position)
    if pending := loader.next_iter_state:
        _correct_distributed_sampler(loader, pending)
        if pending.get("_iterator_finished"):
            _finish_epoch(loader)
        else:
            _resume_at_next_iter(loader)
    generators = generators_of(loader)
    for name, state in generator_states.items():
        generators[name].set(state)


def _correct_distributed_sampler(loader: Any, position: Any) -> None:
    """Until its first index is taken, it still reports the count of the epoch before."""
    if _is_torchdatas(type(loader.sampler), "sampler", "StatefulDistributedSampler"):
        main = position.get("_snapshot", {}).get("_main_snapshot", position)
        if batches := main["_sampler_iter_state"]:
            batches["sampler_state"]["yielded"] = batches["samples_yielded"]
        else:
            main["_index_sampler_state"]["yielded"] = main["_sampler_iter_yielded"]


def _finish_epoch(loader: Any) -> None:
    """Now, or loading the old epoch would undo the set_epoch() that begins the new one."""
    loader._iterator = loader._get_iterator()
    # A sampler that loads lazily would apply the old position to the new epoch, and leave it empty.
    next(loader._iterator._sampler_iter, None)


def _resume_at_next_iter(loader: Any) -> None:
    """Not now, since the loop has yet to call set_epoch(). That iterator must draw nothing."""

    def get_iterator() -> Any:
        del loader._get_iterator
        random = _random.state()
        generators = [(generator, generator.get()) for generator in generators_of(loader).values()]
        iterator = loader._get_iterator()
        _random.set_state(random)
        for generator, state in generators:
            generator.set(state)
        return iterator

    loader._get_iterator = get_iterator
