"""The ranks of torch.distributed, as the library's sf_team, on a gloo group of their own.

Only the training thread uses it, so it never meets the job's own collectives.
"""

import ctypes
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from stillframe._arrays.torch import network
from stillframe._arrays.torch.collectives import is_distributed
from stillframe._binding import native
from stillframe._binding.errors import RanksError

_SLICE = timedelta(milliseconds=native.WAIT_SLICE_MS)
_RANKS_SHOWN = 16
_LAST_ROUND_SECONDS = 2
_ENDING_SECONDS = 15


def place_in_job() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)


def team_of_job(timeout_seconds: int) -> "Team | None":
    return Team(timeout_seconds) if place_in_job()[1] > 1 else None


def _below(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


class Team:
    def __init__(self, timeout_seconds: int) -> None:
        self.rank, self.ranks = place_in_job()
        self._timeout_seconds = timeout_seconds
        store = distributed.distributed_c10d._get_default_store()
        self.address = network.address_toward_master(store)
        self._call_roll(_below("stillframe", store))
        self._group: Any = network.connect(
            _below("gloo", self._store), self.rank, self.ranks, self.address, timeout_seconds
        )
        self._options = distributed.AllreduceOptions()
        self._options.reduceOp = distributed.ReduceOp.MAX  # type: ignore[assignment]
        self._rounds = self._endings = 0
        self._work: Any = None
        self._values = torch.empty(0)
        self.interruption: BaseException | None = None
        self.native = native.Team(
            self.rank,
            self.ranks,
            1,  # The library asks the ranks where they are.
            None,
            self._for_c(self._start),
            self._for_c(self._finish),
        )

    def close(self) -> None:
        """Runs no collective. It only gives the last one a moment to end."""
        deadline = time.monotonic() + _LAST_ROUND_SECONDS
        while self._work and not self._work.is_completed() and time.monotonic() < deadline:
            time.sleep(0.001)
        if self._work and not self._work.is_completed():
            # Freeing the group would wait for that round, which may never end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self._group = self._work = None

    def end_together(self, step: int | None) -> bool:
        """Whether all ranks are ending at `step`, and can store it. None says that this one cannot.

        It is no collective, since a rank may never come. The first verdict holds for all.
        """
        self._endings += 1
        store = _below(f"ending {self._endings}", self._store)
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

    def _call_roll(self, store: Any) -> None:
        """Gloo would wait for a missing rank without naming it.

        The store may hold the keys of a job before a restart. So each rank leaves a new mailbox,
        to which rank 0 sends a new prefix.
        """
        name = uuid.uuid4().hex
        if self.rank > 0:
            store.set(f"mailbox/{self.rank}", name)
            self._await(lambda: store.check([name]), lambda: "rank 0")
            name = store.get(name).decode()
        self._store = _below(name, store)
        self._store.set(f"0/{self.rank}", network.place_of(self.address))
        missing = set(range(1, self.ranks))

        def all_have_come() -> bool:
            if self.rank > 0:
                return bool(self._store.check(["all"]))
            for rank in list(missing):
                if self._store.check([f"0/{rank}"]):
                    missing.remove(rank)
                elif store.check([f"mailbox/{rank}"]):
                    store.set(store.get(f"mailbox/{rank}").decode(), name)
            return not missing

        self._await(all_have_come, lambda: self._absent(0))
        if self.rank == 0:
            places = [self._store.get(f"0/{rank}").decode() for rank in range(self.ranks)]
            self._store.set("all", network.way_out(places))
        self.address = network.public_address(self.address, self._store.get("all").decode())

    def _await(self, condition: Callable[[], bool], absent: Callable[[], str]) -> None:
        since = time.monotonic()
        while not condition():
            waited = time.monotonic() - since
            if waited > self._timeout_seconds:
                raise RanksError(
                    f"{absent()} made no Checkpointer within {self._timeout_seconds} s. Make it "
                    "on every rank, or pass distributed=False for one rank's own"
                )
            time.sleep(min(0.001 + waited / 10, 0.5))

    def _absent(self, number: int) -> str:
        ranks = [str(r) for r in range(self.ranks) if not self._store.check([f"{number}/{r}"])]
        more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
        names = ", ".join(ranks[:_RANKS_SHOWN]) + more
        return f"rank{'s' * (len(ranks) > 1)} {names}" if ranks else "another rank"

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
        self._values = torch.frombuffer(
            bytearray(ctypes.string_at(values, 8 * count)), dtype=torch.int64
        )
        self._work = self._group.allreduce([self._values], self._options)

    def _finish(self, values: Any, count: int) -> None:
        since, told = time.monotonic(), False
        while not self._is_done():
            if not told:
                told = True
                self._store.set(f"{self._rounds}/{self.rank}", "")
            if time.monotonic() - since > self._timeout_seconds:
                raise RanksError(
                    f"rank {self.rank} waited {self._timeout_seconds} s in a call that "
                    f"{self._absent(self._rounds)} did not come to. Make the same Checkpointer "
                    "calls on every rank, or raise timeout_seconds"
                )
        if told:
            self._store.delete_key(f"{self._rounds}/{self.rank}")
        ctypes.memmove(values, self._values.data_ptr(), 8 * count)

    def _is_done(self) -> bool:
        ended = self._work.is_completed()
        try:
            self._work.wait(_SLICE)
        except RuntimeError as error:
            if not ended:
                return False
            raise RanksError(
                f"rank {self.rank} lost touch with another rank, which has ended or closed its "
                f"Checkpointer. Look at the other ranks' logs ({str(error).splitlines()[0]:.300})"
            ) from error
        return True
