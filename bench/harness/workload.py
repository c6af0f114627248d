"""A training loop: GPT-2 with fp32 weights and fused AdamW, under bf16 autocast on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, logging

from bench.harness.progress import note
from bench.harness.shapes import ON_GPU, STAND_INS, Shape

logging.set_verbosity_error()


def describe_machine() -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {"gpu": "no GPU", "gpu_bytes": 0, "torch": torch.__version__}
    _, gpu_bytes = torch.cuda.mem_get_info()
    return {"gpu": torch.cuda.get_device_name(), "gpu_bytes": gpu_bytes, "torch": torch.__version__}


class Workload:
    def __init__(self, shape: Shape | None = None, kind: str = "alone") -> None:
        """`kind` is "ddp" or "fsdp" for a rank of torchrun's."""
        self.gpu = torch.cuda.is_available()
        self.device = "cuda" if self.gpu else "cpu"
        self.shape = shape = shape or (ON_GPU if self.gpu else STAND_INS)["reference"]
        self.batch = shape.rows, shape.length
        config = GPT2Config(
            n_embd=shape.width,
            n_layer=shape.layers,
            n_head=shape.heads,
            vocab_size=shape.vocabulary,
            n_positions=shape.positions,
        )
        config.use_cache = False
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = GPT2LMHeadModel(config).train()
        self.forward = self.model if kind == "alone" else self._distribute(kind)
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.state = {"model": self.model, "optim": self.optim}

    def _distribute(self, kind: str) -> torch.nn.Module:
        from torch.distributed.fsdp import fully_shard

        torch.use_deterministic_algorithms(True)
        if self.gpu:
            torch.cuda.set_device(0)
        torch.distributed.init_process_group("nccl" if self.gpu else "gloo")
        torch.manual_seed(1 + torch.distributed.get_rank())
        if kind == "ddp":
            return torch.nn.parallel.DistributedDataParallel(self.model)
        for block in self.model.transformer.h:
            fully_shard(block)
        return fully_shard(self.model)

    def train_step(self, before_update: Callable[[], None] = lambda: None) -> float:
        for _ in range(self.shape.micro_batches):
            tokens = torch.randint(self.model.config.vocab_size, self.batch, device=self.device)
            with torch.autocast(self.device, torch.bfloat16, enabled=self.gpu):
                loss = self.forward(tokens, labels=tokens).loss
            loss.backward()
        before_update()
        self.optim.step()
        self.optim.zero_grad()
        return loss.item()

    def fill_gpu(self) -> None:
        """After a step or two, when training has all the memory that it needs."""
        if self.shape.gpu_share:
            free, total = torch.cuda.mem_get_info()
            lacking = max(0, int(free - (1 - self.shape.gpu_share) * total))
            self.ballast = torch.empty(lacking, dtype=torch.uint8, device=self.device)
            note(f"the GPU is {1 - torch.cuda.mem_get_info()[0] / total:.0%} full")

    def synchronize(self) -> None:
        if self.gpu:
            torch.cuda.synchronize()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optim": self.optim.state_dict()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Each once, tied or not."""
        found = {name: value.detach() for name, value in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            found |= {f"{name}/{key}": value for key, value in self.optim.state[parameter].items()}
        return found

    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def fingerprint(self) -> list[int]:
        held = (t.to_local() if hasattr(t, "to_local") else t for t in self.tensors().values())
        sums = [t.view(torch.int32).sum(dtype=torch.int64) for t in held]
        return torch.stack(sums).tolist()

    def forget(self) -> None:
        """Makes the state wrong, so that a restore has to put all of it right."""
        for tensor in self.tensors().values():
            tensor.zero_()
        self.synchronize()
