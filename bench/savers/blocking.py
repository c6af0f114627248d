import safetensors.torch
import torch

from bench.savers import Saver


class TorchSave(Saver):
    name = "torch.save + fsync"
    sets_interval = True

    def write(self) -> None:
        torch.save(self.workload.state_dict(), self.directory / "state")

    def restore(self) -> None:
        self.workload.optim.state.clear()
        state = torch.load(self.directory / "state")
        self.workload.model.load_state_dict(state["model"])
        self.workload.optim.load_state_dict(state["optim"])


class Safetensors(Saver):
    name = "safetensors + fsync"

    def write(self) -> None:
        safetensors.torch.save_file(self.workload.tensors(), self.directory / "state")

    def restore(self) -> None:
        """In the file's order, and with no second copy of the state on the GPU."""
        tensors = self.workload.tensors()
        with safetensors.safe_open(self.directory / "state", "pt", self.workload.device) as file:
            for name in file.offset_keys():
                tensors[name].copy_(file.get_tensor(name))


class CopyOnly(Saver):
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
