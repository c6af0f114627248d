import time
from pathlib import Path

from nvidia_resiliency_ext.checkpointing.async_ckpt import state_dict_saver
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue, AsyncRequest
from nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async import FileSystemWriterAsync

from bench.harness.workload import Workload
from bench.savers import WRITERS, Saver, dcp, join_group_of_one


class Nvrx(Saver):
    """A lasting worker keeps the tensors' CUDA IPC handles, and copies them to pinned memory."""

    name = "nvidia-resiliency-ext"
    warm_up_saves = 1

    def __init__(self, workload: Workload, directory: Path) -> None:
        if not workload.gpu:
            raise RuntimeError("it needs a GPU")
        super().__init__(workload, directory)
        join_group_of_one()
        AsyncCallsQueue.warmup_persistent_caller(rank=0)
        self.queue = AsyncCallsQueue()
        state_dict_saver.init_checkpoint_metadata_cache()

    def save(self) -> None:
        start = time.perf_counter()
        # It writes one file before it starts the other threads, so smaller files suit it.
        writer = FileSystemWriterAsync(
            self.directory, thread_count=2 * WRITERS, use_cached_data_structure=True
        )
        pending = state_dict_saver.save_state_dict_async_plan(
            self.workload.state_dict(), writer, enable_cache=True
        )

        def finish() -> None:
            state_dict_saver.save_state_dict_async_finalize(pending)
            self.durable_seconds = time.perf_counter() - start

        write, preload, arguments = writer.get_save_function_and_args()
        request = AsyncRequest(write, arguments, [finish], preload_fn=preload)
        self.queue.schedule_async_request(request)

    def is_durable(self) -> bool:
        self.queue.maybe_finalize_async_calls(no_dist=True)
        return self.queue.get_num_unfinalized_calls() == 0

    def restore(self) -> None:
        dcp.load(self.workload, self.directory)
