from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_checkpointing import CheckpointManager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from bench.harness.workload import Workload
from bench.savers import WRITERS, Background


class TorchCheckpointing(Background):
    """Its defaults stage on a side stream into pinned shared memory, and write in a process."""

    name = "torch-checkpointing + fsync"
    warm_up_saves = 1
    syncs = False

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        # Its direct writes are not aligned, so ext4 and XFS refuse them.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        config = CheckpointManager.Config(storage_config=storage)
        config.save.writer_config.file_write_max_threads = WRITERS
        self.manager = config.build()

    def _items(self) -> dict[str, Any]:
        """Each item is one file, with one writer. So there are as many, of about one size."""
        tensors = sorted(self.workload.tensors().items(), key=lambda pair: pair[1].nbytes)
        return {f"part{number}": dict(tensors[number::WRITERS]) for number in range(WRITERS)}

    def start(self) -> Callable[[], object]:
        return self.manager.save(str(self.directory), self._items()).result

    def before_update(self) -> None:
        with self.manager.lock():
            pass

    def restore(self) -> None:
        self.manager.load(self.directory, into=self._items())
