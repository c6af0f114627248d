"""The ranks of torch.distributed, as the library's sf_team, on a tree of connections of their own.

Only the training thread starts rounds, and they never meet the job's own collectives.
"""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as distributed

from stillframe._arrays.torch import network
from stillframe._arrays.torch.collectives import is_distributed
from stillframe._arrays.torch.roll_call import RollCall, absent_from, below, comes_true
from stillframe._binding import native
from stillframe._binding.errors import RanksError
from stillframe._binding.tree import Tree

_LAST_ROUND_SECONDS = 2
_ENDING_SECONDS = 15


def place_in_job() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)


def team_of_job(timeout_seconds: int) -> "Team | None":
    return Team(timeout_seconds) if place_in_job()[1] > 1 else None


class Team:
    def __init__(self, timeout_seconds: int) -> None:
        self.rank, self.ranks = place_in_job()
        self._timeout_seconds = timeout_seconds
        store = distributed.distributed_c10d._get_default_store()
        roll = RollCall(store, self.rank, self.ranks, timeout_seconds)
        self.address, self._store = roll.address, roll.store
        self._rounds = self._endings = 0
        self.interruption: BaseException | None = None
        self.native = native.Team(
            self.rank,
            self.ranks,
            1,  # The library asks the ranks where they are.
            None,
            self._for_c(self._start),
            self._for_c(self._finish),
        )
        where = network.named_interfaces() or self.address
        try:
            self._tree = Tree(self.rank, self.ranks, where)
            try:
                self._connect(roll.name)
            except BaseException:
                self._tree.close()
                raise
        except RanksError as error:
            raise RanksError(
                f"rank {self.rank} cannot connect to the other ranks from {where} ({error}). Set "
                "GLOO_SOCKET_IFNAME to an interface that leads to their machines, and open the "
                "firewall between them"
            ) from None

    def close(self) -> None:
        """Runs no round. It only gives the last one a moment to end."""
        try:
            with suppress(RanksError):
                self._ends_within(_LAST_ROUND_SECONDS)
        finally:
            self._tree.close()

    def end_together(self, step: int | None) -> bool:
        """Whether all ranks are ending at `step`, and can store it. None says that this one cannot.

        It is no round, since a rank may never come. The first verdict holds for all.
        """
        self._endings += 1
        store = below(f"ending {self._endings}", self._store)
        deadline = time.monotonic() + min(_ENDING_SECONDS, self._timeout_seconds)
        try:
            all_came = step is not None and store.add(str(step), 1) == self.ranks
            while step is not None and not all_came and time.monotonic() < deadline:
                if store.check(["verdict"]):
                    break
                time.sleep(0.01)
            return bool(store.compare_set("verdict", "", str(all_came)) == b"True")
        except RuntimeError:  # The rank that serves the store has left.
            return False

    def _connect(self, secret: str) -> None:
        """It ends with a round, which shows that every rank has its connections."""
        addresses, parent = below("address", self._store), str(self._tree.parent)
        if self._tree.address:
            addresses.set(str(self.rank), self._tree.address)
        if not comes_true(lambda: addresses.check([parent]), self._timeout_seconds):
            raise RanksError(f"rank {parent} gave no address within {self._timeout_seconds} s")
        self._tree.connect(addresses.get(parent), secret)
        self._tree.start(ctypes.c_int64(), 1)
        if not self._ends_within(self._timeout_seconds):
            raise RanksError(f"no answer within {self._timeout_seconds} s")

    def _ends_within(self, seconds: float, values: Any = None) -> bool:
        deadline = time.monotonic() + seconds
        while not self._tree.has_ended(values):
            if time.monotonic() > deadline:
                return False
        return True

    def _for_c(self, action: Callable[[Any, int], None]) -> Any:
        def call(context: Any, values: Any, count: int, problem: int, size: int) -> bool:
            try:
                action(values, count)
                return True
            except BaseException as error:
                if not isinstance(error, RanksError):
                    self.interruption = error
                text = (str(error) or repr(error)).encode(errors="replace")[:size]
                ctypes.memmove(problem, text, len(text))
                return False

        return native.Round(call)

    def _start(self, values: Any, count: int) -> None:
        self._rounds += 1
        self._tree.start(values, count)

    def _finish(self, values: Any, count: int) -> None:
        if self._tree.has_ended(values):
            return
        waiting = below(f"round {self._rounds}", self._store)
        # If the rank that serves the store has ended, the tree is about to say so.
        with suppress(RuntimeError):
            waiting.set(str(self.rank), "")
        if not self._ends_within(self._timeout_seconds, values):
            raise RanksError(
                f"rank {self.rank} waited {self._timeout_seconds} s in a call that "
                f"{absent_from(waiting, self.ranks) or 'another rank'} did not come to. Make the "
                "same Checkpointer calls on every rank, or raise timeout_seconds"
            )
        with suppress(RuntimeError):
            waiting.delete_key(str(self.rank))
