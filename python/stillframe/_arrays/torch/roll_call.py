"""The ranks meet in torch's store, with the same few requests each however many they are."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stillframe._arrays.torch import network
from stillframe._binding.errors import RanksError

_RANKS_SHOWN = 16
_KEYS_AT_ONCE = 64


def below(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def comes_true(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """The store's own waits would not heed Ctrl-C."""
    since = time.monotonic()
    while not condition():
        waited = time.monotonic() - since
        if waited > timeout_seconds:
            return False
        time.sleep(min(0.001 + waited / 10, 0.5))
    return True


def absent_from(store: Any, ranks: int) -> str:
    """Names the ranks whose numbers are no keys of `store`, or is empty."""

    def absent() -> Iterator[str]:
        for first in range(0, ranks, _KEYS_AT_ONCE):
            keys = [str(rank) for rank in range(first, min(first + _KEYS_AT_ONCE, ranks))]
            if not store.check(keys):
                yield from (key for key in keys if not store.check([key]))

    found = list(itertools.islice(absent(), _RANKS_SHOWN + 1))
    names = ", ".join(found[:_RANKS_SHOWN]) + " and more" * (len(found) > _RANKS_SHOWN)
    return f"rank{'s' * (len(found) > 1)} {names}" if found else ""


class RollCall:
    """Waits for all ranks. They then share a new `name`, and `store` has the keys below it.

    The store may hold the calls of a job before a restart. A rank answers each call that it has
    not answered before, and only a rank 0 that lives ends one, when all have answered.
    """

    def __init__(self, store: Any, rank: int, ranks: int, timeout_seconds: int) -> None:
        self._calls, self._rank, self._ranks = below(f"stillframe/{ranks}", store), rank, ranks
        self._own, self._network = network.address_toward_master(store), network.identity()
        self.name = ""
        self.store: Any = None
        if rank == 0:
            self._calls.set("call", f"{uuid.uuid4().hex} {self._network}")
        if not comes_true(self._have_all_come, timeout_seconds):
            absent = absent_from(below("here", self.store), ranks) if self.store else ""
            raise RanksError(
                f"{absent or ('rank 0' if rank else 'another rank')} made no Checkpointer within "
                f"{timeout_seconds} s. Make it on every rank, or pass distributed=False for one "
                "rank's own"
            )
        self.address = self._end()

    def _have_all_come(self) -> bool:
        if self.name or self._calls.check(["call"]):
            name, callers_network = self._calls.get("call").decode().split()
            if name != self.name:
                self._answer(name, callers_network)
        if self._rank == 0:
            return bool(self.store.add("count", 0) == self._ranks)
        return bool(self.store and self.store.check(["all"]))

    def _answer(self, name: str, callers_network: str) -> None:
        self.name, self.store = name, below(name, self._calls)
        if below("here", self.store).add(str(self._rank), 1) > 1:
            self.store = None
            return
        if not network.is_loopback(self._own):
            self.store.compare_set("outside", "", self._own)
        elif self._network != callers_network:
            self.store.set("apart", "")
        self.store.add("count", 1)

    def _end(self) -> str:
        """Returns the address at which the others reach this rank."""
        if self._rank == 0:
            self.store.set("all", self._way_out())
        return network.public_address(self._own, self.store.get("all").decode())

    def _way_out(self) -> str:
        """An address that ranks on loopback are to find a route to, or "" if loopback serves."""
        if self.store.check(["outside"]):
            return str(self.store.get("outside").decode())
        return network.ANYWHERE if self.store.check(["apart"]) else ""
