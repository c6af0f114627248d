import os
from collections.abc import Callable
from pathlib import Path

from torchsnapshot import Snapshot

from ..workload import Workload
from . import Background, join_group_of_one


class TorchSnapshot(Background):
    name = "torchsnapshot + fsync"
    syncs = False

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        join_group_of_one()
        # With room for less than the state, the call would wait for writes.
        os.environ["TORCHSNAPSHOT_PER_RANK_MEMORY_BUDGET_BYTES"] = str(3 * workload.size_bytes())

    def start(self) -> Callable[[], object]:
        return Snapshot.async_take(str(self.directory), self.workload.state).wait

    def restore(self) -> None:
        Snapshot(str(self.directory)).restore(self.workload.state)
