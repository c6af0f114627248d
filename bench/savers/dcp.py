import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from bench.harness.workload import Workload
from bench.savers import WRITERS, Background, join_group_of_one

warnings.filterwarnings("ignore", module="torch.distributed")


def load(workload: Workload, directory: Path) -> None:
    if not workload.optim.state:
        get_optimizer_state_dict(workload.model, workload.optim)  # makes the state to load into
    dcp.load(workload.state_dict(), checkpoint_id=directory)


class Defaults(Background):
    name = "DCP async_save, defaults"

    def start(self) -> Callable[[], object]:
        return dcp.async_save(self.workload.state_dict(), checkpoint_id=self.directory).result

    def restore(self) -> None:
        load(self.workload, self.directory)


class Best(Defaults):
    name = "DCP at its best"
    warm_up_saves = 2
    staging: Future | None = None

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        join_group_of_one()
        # PyTorch 2.11 otherwise frees its pinned buffers after each save, and fails on the second.
        StateDictStager.close = lambda self: None
        gpu = workload.gpu
        self.stager = DefaultStager(StagingOptions(gpu, True, True, gpu))
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        # Its writing process takes seconds to start. This has that overlap with a restore.
        self.primer = dcp.async_save(
            {"nothing": 0},
            checkpoint_id=directory.with_name(f"primer-{os.getpid()}"),
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        )

    def start(self) -> Callable[[], object]:
        self.primer.result()
        response = dcp.async_save(
            self.workload.state_dict(),
            storage_writer=dcp.FileSystemWriter(self.directory, thread_count=WRITERS),
            planner=self.planner,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=self.stager,
        )
        self.staging = response.staging_completion
        return response.upload_completion.result

    def is_durable(self) -> bool:
        return self.primer.done() and super().is_durable()

    def before_update(self) -> None:
        if self.staging:
            self.staging.result()
        self.staging = None
