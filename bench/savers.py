"""stillframe and its peers, behind one interface."""

import os
import shutil
import socket
import time
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from .server import Server
from .workload import Workload

warnings.filterwarnings("ignore", module="torch.distributed")


class Saver:
    """By default a save blocks until it is durable."""

    name: str
    warm_up_saves = 0
    restores = True

    def __init__(self, workload: Workload, directory: Path) -> None:
        self.workload, self.directory = workload, directory
        self.durable_seconds: float | None = None
        directory.mkdir()

    def save(self) -> None:
        start = time.perf_counter()
        self.write()
        self.durable_seconds = time.perf_counter() - start

    def write(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def before_update(self) -> None:
        """Runs just before each optimizer step."""

    def is_durable(self) -> bool:
        return True

    def clear(self) -> None:
        """Before a save, outside the timing."""
        shutil.rmtree(self.directory)
        self.directory.mkdir()

    def close(self) -> None:
        shutil.rmtree(self.directory)


class Stillframe(Saver):
    """It removes the snapshot before by itself, inside the timing."""

    name = "stillframe"
    checkpointer: stillframe.Checkpointer | None = None
    step = 0
    compress = False

    def open(self) -> stillframe.Checkpointer:
        return stillframe.Checkpointer(
            self.location(), self.workload.state, every=1, keep=1, compress=self.compress
        )

    def location(self) -> Path | str:
        return self.directory

    def save(self) -> None:
        self.checkpointer = self.checkpointer or self.open()
        self.step += 1
        self.checkpointer.step(self.step)

    def is_durable(self) -> bool:
        stats = self.checkpointer.stats()
        if stats["dropped"] or stats["failed"]:
            raise RuntimeError(f"a snapshot was lost: {stats}")
        self.durable_seconds = stats["durable_seconds"]
        return stats["durable_step"] == self.step

    def clear(self) -> None:
        pass

    def stop(self) -> None:
        self.checkpointer.close()

    def restore(self) -> None:
        """As a new process would: a new Checkpointer, and an optimizer with no state."""
        self.workload.optim.state.clear()
        self.checkpointer = self.open()
        self.checkpointer.restore()

    def close(self) -> None:
        self.stop()
        super().close()


class StillframeCompressed(Stillframe):
    name = "stillframe, compressed"
    compress = True


class StillframeServer(Stillframe):
    name = "stillframe, through a loopback server"

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        self.server = Server(directory)

    def location(self) -> str:
        return self.server.location

    def close(self) -> None:
        self.stop()
        self.server.close()
        super().close()


def _fsync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


class TorchSave(Saver):
    name = "torch.save + fsync"

    def write(self) -> None:
        torch.save(self.workload.state_dict(), self.directory / "state")
        _fsync(self.directory / "state")

    def restore(self) -> None:
        state = torch.load(self.directory / "state")
        self.workload.model.load_state_dict(state["model"])
        self.workload.optim.load_state_dict(state["optim"])


class Safetensors(Saver):
    name = "safetensors + fsync"

    def write(self) -> None:
        safetensors.torch.save_file(self.workload.tensors(), self.directory / "state")
        _fsync(self.directory / "state")

    def restore(self) -> None:
        loaded = safetensors.torch.load_file(self.directory / "state", self.workload.device)
        for name, tensor in self.workload.tensors().items():
            tensor.copy_(loaded[name])


class DcpDefaults(Saver):
    name = "DCP async_save, defaults"

    def start(self) -> Any:
        return dcp.async_save(self.workload.state_dict(), checkpoint_id=self.directory)

    def save(self) -> None:
        start = time.perf_counter()
        self.durable_seconds = None
        self.upload = self.start()

        def note_time(_: Any) -> None:
            self.durable_seconds = time.perf_counter() - start

        self.upload.add_done_callback(note_time)

    def is_durable(self) -> bool:
        return self.durable_seconds is not None and self.upload.result() is not None

    def restore(self) -> None:
        dcp.load(self.workload.state_dict(), checkpoint_id=self.directory)


class DcpBest(DcpDefaults):
    name = "DCP at its best"
    warm_up_saves = 2
    restores = False
    staging: Any = None

    def __init__(self, workload: Workload, directory: Path) -> None:
        super().__init__(workload, directory)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", rank=0, world_size=1)
        # PyTorch 2.11 otherwise frees its pinned buffers after each save, and fails on the second.
        StateDictStager.close = lambda self: None
        gpu = workload.gpu
        self.stager = DefaultStager(StagingOptions(gpu, True, True, gpu))
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def start(self) -> Any:
        response = dcp.async_save(
            self.workload.state_dict(),
            storage_writer=dcp.FileSystemWriter(self.directory, thread_count=8),
            planner=self.planner,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=self.stager,
        )
        self.staging = response.staging_completion
        return response.upload_completion

    def before_update(self) -> None:
        if self.staging:
            self.staging.result()
        self.staging = None

    def close(self) -> None:
        torch.distributed.destroy_process_group()
        super().close()


class BlockingCopy(Saver):
    name = "blocking copy to host, no write"
    warm_up_saves = 1
    restores = False
    copies: list[torch.Tensor] | None = None

    def save(self) -> None:
        tensors = list(self.workload.tensors().values())
        self.copies = self.copies or [
            torch.empty_like(tensor, device="cpu", pin_memory=self.workload.gpu)
            for tensor in tensors
        ]
        for copy, tensor in zip(self.copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        self.workload.synchronize()


PEERS = (TorchSave, Safetensors, DcpDefaults, DcpBest, BlockingCopy)
