"""The position of a data loader, with the random numbers that making its iterator draws.

torchdata's state_dict() makes an iterator if there is none, and its load_state_dict() leaves one to
be made later. Either draws numbers that an undisturbed run does not. See docs/guides/data.md.
"""

import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from stillframe._arrays.torch.loaders import draws
from stillframe._arrays.torch.loaders.facts import change_in
from stillframe._arrays.torch.loaders.passes import Follower, generators_of, is_held
from stillframe._arrays.torch.loaders.torchdata import FINISHED, StatefulFollower
from stillframe._binding.errors import unstorable
from stillframe._tree.encode import Encoder, Handler

if TYPE_CHECKING:
    from stillframe._core.restore import Restore

_OURS = "stillframe"  # the key, beside the loader's own, for what torchdata leaves out


def _is_torchdatas(kind: type, module: str, name: str) -> bool:
    found = sys.modules.get(f"torchdata.stateful_dataloader.{module}")
    return issubclass(kind, getattr(found, name, ()))


def is_stateful_loader(kind: type) -> bool:
    return _is_torchdatas(kind, "stateful_dataloader", "StatefulDataLoader")


def follower_of(loader: Any) -> Any:
    """None for what is no DataLoader, or keeps a state in a way of its own."""
    if is_stateful_loader(type(loader)):
        return StatefulFollower.of(loader)
    is_plain = issubclass(type(loader), DataLoader) and not hasattr(loader, "state_dict")
    return Follower.of(loader) if is_plain and hasattr(loader, "_dataset_kind") else None


def follow_loaders(dry_run: Encoder) -> dict[str, Follower]:
    """Follows the state's loaders from now on. Returns their followers, by path."""
    followers = {path: follower_of(loader) for path, loader in dry_run.loaders.items()}
    for path, owner in dry_run.objects.items():
        for part in getattr(owner, "__dict__", {}).values():
            if isinstance(part, Follower):
                followers[path] = part
            elif is_stateful_loader(type(part)):
                # The object may pass on this loader's state, which is then complete too.
                follower_of(part)
    for path, follower in followers.items():
        dry_run.inexact += follower.objections(path)
    return followers


def resting_workers(loader: Any) -> Any:
    """The random state of persistent workers between passes, or None. Follows them from now on."""
    base = getattr(loader, "base_dataloader", loader)
    follower = getattr(base, "persistent_workers", False) and follower_of(base)
    return follower.at_rest() if follower else None


def resume_workers(loader: Any, saved: Any) -> None:
    """With what resting_workers() gave."""
    base = getattr(loader, "base_dataloader", loader)
    if saved and getattr(base, "persistent_workers", False) and (follower := follower_of(base)):
        follower.rest(saved)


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
    if encoder.dry_run:
        encoder.loaders[path] = loader
        return None
    return encoder.encode(state_of(loader), path, depth + 1)


def state_of(loader: Any) -> dict[str, Any]:
    follower = follower_of(loader)
    ours = {
        "workers": loader.num_workers,
        "shape": follower.shape,
        "generators": {name: generator.get() for name, generator in generators_of(loader).items()},
    }
    if loader._iterator is None:  # whose state would hold them
        ours["others"] = draws.texts(follower.others)
    return {**_position(loader), _OURS: ours}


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
    ours, follower = saved.get(_OURS) or {}, follower_of(loader)
    remedy = f". To start the epoch again, pass skip=[{path!r}]"
    if ours and len(saved) > 1 and ours["workers"] != loader.num_workers:
        here = f"has {loader.num_workers} workers here"
        restore.differs(path, f"{here}, and {ours['workers']} in the snapshot{remedy}")
    elif ours and ours["generators"].keys() != generators_of(loader).keys():
        restore.differs(path, f"differs from the snapshot's in shuffle= or generator={remedy}")
    elif len(saved) > 1 and (change := change_in(follower.shape, ours.get("shape"))):
        # A subclass may keep torchdata's state under a key of its own.
        is_count = FINISHED not in saved or follower.counts_batches(saved)
        if is_count and saved.get(FINISHED):
            planned = {_OURS: planned[_OURS]}
        elif is_count:
            restore.differs(path, change + remedy)
    restore.afterwards(path, lambda: load_position(loader, dict(restore.finished(planned))))


def _load_other(loader: Any, position: Any) -> None:
    loader.load_state_dict(position)
    # A wrapper of torchdata's makes the iterator now, before the random state is restored.
    loader.state_dict()


def load_position(loader: Any, position: dict[Any, Any]) -> None:
    ours, follower = position.pop(_OURS, {}), follower_of(loader)
    if loader._iterator is not None and is_held(loader):
        _redirect(loader._iterator, loader)
    loader.next_iter_state, follower.generators = None, {}
    loader.load_state_dict(position)
    generators = generators_of(loader)
    for name, state in ours.get("generators", {}).items():
        generators[name].set(state)
    draws.write(follower.others, ours.get("others", {}))
    # An epoch under way is resumed at the next iter(), since the loop has yet to call set_epoch().
    if pending := loader.next_iter_state:
        follower.generators = draws.texts(generators)
        _correct_distributed_sampler(loader, pending)
        if pending.get(FINISHED):
            _finish_epoch(loader)


def _redirect(iterator: Any, loader: Any) -> None:
    """One that the program made before the Checkpointer would begin the epoch again."""
    if hasattr(iterator, "stillframe_pass"):
        return

    def next_batch(self: Any) -> Any:
        if "resumed" not in vars(self):
            self.resumed = iter(loader)
        return next(self.resumed)

    kind = type(iterator)
    iterator.__class__ = type(kind.__name__, (kind,), {"__next__": next_batch})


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
    with draws.undone(follower_of(loader).all_generators()):
        next(loader._iterator._sampler_iter, None)
