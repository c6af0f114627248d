"""A Checkpointer's place among the job's ranks. Without torch.distributed, it is rank 0 of 1."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stillframe._arrays import backends
from stillframe._binding import native
from stillframe._binding.errors import Error, warn
from stillframe._core.restore import Restore


class Ranks:
    def __init__(self) -> None:
        self.own, self.count = 0, 1
        self._team: Any = None
        self._gradient_orders: dict[str, Any] = {}

    @property
    def are_several(self) -> bool:
        return self.count > 1

    def join(self, state: Mapping[str, Any], options: native.Options) -> None:
        """If there are others, it waits for them, and sets `options.team`."""
        if training := backends.training_in_use():
            self._team = training.team_of_job(options.timeout_seconds)
        if self._team:
            self.own, self.count = self._team.rank, self._team.ranks
            self._gradient_orders = backends.training().gradient_orders(state)
            options.team = ctypes.pointer(self._team.native)
            options.address = self._team.address.encode()

    @contextmanager
    def rounds(self) -> Iterator[None]:
        """What interrupts a round of the ranks, such as Ctrl-C, cannot pass through the library."""
        try:
            yield
        except Error:
            if self._team and self._team.interruption:
                interruption, self._team.interruption = self._team.interruption, None
                raise interruption from None
            raise

    def random_state(self) -> dict[str, Any]:
        """What a snapshot keeps beside the generators: the order in which DDP adds up."""
        orders = {name: order.get() for name, order in self._gradient_orders.items()}
        return {"ddp": orders} if orders else {}

    def resume(self, restore: Restore, saved_count: int) -> None:
        if saved_count == self.count:
            for name, order in self._gradient_orders.items():
                order.play(restore.gradient_orders.get(name))
        elif self.own == 0:
            warn(
                f"step {restore.step} was saved by {saved_count} ranks, and this job has "
                f"{self.count}. Shards are cut anew. Of buffers, random state and running metrics, "
                "each rank loads one saved rank's, and the rest is left"
            )

    def end_together(self, step: int | None) -> bool:
        return bool(self._team.end_together(step)) if self._team else step is not None

    def leave(self) -> None:
        if self._team:
            self._team.close()
        while self._gradient_orders:
            self._gradient_orders.popitem()[1].close()
