import os
import time
from collections.abc import Callable
from pathlib import Path

from torchsnapshot import Snapshot

from bench.harness.progress import note
from bench.harness.workload import Workload
from bench.savers import Background, join_group_of_one

UNBATCHED = "TORCHSNAPSHOT_DISABLE_BATCHING"


class TorchSnapshot(Background):
    name = "torchsnapshot + fsync"
    syncs = False

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        join_group_of_one()
        # With room for less than the state, the call would wait for writes.
        os.environ["TORCHSNAPSHOT_PER_RANK_MEMORY_BUDGET_BYTES"] = str(3 * workload.size_bytes())
        if workload.gpu:  # unbatched, it would write host tensors while they change
            trials = {setting: self._blocked_seconds(setting) for setting in ("1", "0")}
            os.environ[UNBATCHED] = min(trials, key=trials.get)
            note(f"the weights alone blocked for these seconds, by {UNBATCHED}: {trials}")

    def _blocked_seconds(self, setting: str) -> float:
        """Batches make fewer copies from the GPU, but on one thread in place of four."""
        os.environ[UNBATCHED], start = setting, time.perf_counter()
        pending = Snapshot.async_take(str(self.directory), {"model": self.workload.model})
        seconds = time.perf_counter() - start
        pending.wait()
        self.clear()
        return seconds

    def start(self) -> Callable[[], object]:
        return Snapshot.async_take(str(self.directory), self.workload.state).wait

    def restore(self) -> None:
        Snapshot(str(self.directory)).restore(self.workload.state)
