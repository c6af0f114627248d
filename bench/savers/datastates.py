import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch
from datastates.llm import Checkpointing, checkpointing

from bench.harness.workload import Workload
from bench.savers import Background

POLL_SECONDS = 0.02


class DataStates(Background):
    """One thread copies to a pinned cache during forward and backward, and another writes that.

    Its copies do not wait for the training stream. A step ends in loss.item(), so they need not.
    """

    name = "DataStates-LLM + fsync"
    warm_up_saves = 1
    syncs = False

    def __init__(self, workload: Workload, directory: Path) -> None:
        if not workload.gpu:
            raise RuntimeError("it needs a GPU")
        super().__init__(workload, directory)
        self.path = directory / "state"
        # With room for less than the state, the optimizer would wait for writes.
        cache_gib = workload.size_bytes() / 2**30 + 0.01
        self.engine = Checkpointing({"host_cache_size": cache_gib})
        self.queued = threading.Event()
        self.queued.set()
        self.mark = torch.ones(1, device=workload.device)  # to queue behind the copies
        checkpointing.open = self._open

    def _open(self, path: str, mode: str) -> BinaryIO:
        """It opens the file once the tensors are queued, and would truncate those written."""
        self.queued.set()
        return Path(path).open("r+b" if mode == "wb" else mode)

    def start(self) -> Callable[[], object]:
        self.directory.mkdir()
        self.path.touch()
        self.queued.clear()
        # It would copy tied weights twice. Its cache has no padding, so the small tensors go last,
        # which leaves the large ones aligned.
        state = dict(sorted(self.workload.tensors().items(), key=lambda pair: -pair[1].nbytes))
        # This is all that its save() does, but that drops the future, and any failure with it.
        parsed = self.engine.executor.submit(self.engine.save_background, state, str(self.path))
        parsed.add_done_callback(lambda _: self.queued.set())

        def wait() -> None:
            parsed.result()
            self._wait_for_writes()

        return wait

    def _wait_for_writes(self) -> None:
        """It has no call for this. It writes in order, so a file that is queued last tells."""
        last = self.directory / "written"
        self.engine.ckpt_engine.async_save([(0, self.mark, 0, str(last))])
        while not last.exists():
            time.sleep(POLL_SECONDS)

    def before_update(self) -> None:
        """Where DeepSpeed waits. Its wait() covers only the copies that are queued by then."""
        self.queued.wait()
        self.engine.wait()

    def restore(self) -> None:
        """It loads only into host memory."""
        loaded = self.engine.load(str(self.path))
        for name, tensor in self.workload.tensors().items():
            tensor.copy_(loaded[name])
