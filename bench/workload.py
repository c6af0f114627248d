"""The reference workload: GPT-2 large on a GPU, and a small GPT-2 without one."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, logging

logging.set_verbosity_error()


class Workload:
    def __init__(self) -> None:
        self.gpu = torch.cuda.is_available()
        self.device = "cuda" if self.gpu else "cpu"
        if self.gpu:
            self.name, self.batch = "GPT-2 large", (8, 1024)
            config = GPT2Config(n_embd=1280, n_layer=36, n_head=20)
        else:
            self.name, self.batch = "GPT-2, 6 layers of 384", (1, 32)
            config = GPT2Config(n_embd=384, n_layer=6, n_head=6, vocab_size=4096)
        config.use_cache = False
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = GPT2LMHeadModel(config).train()
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.state = {"model": self.model, "optim": self.optim}

    def train_step(self, before_update: Callable[[], None] = lambda: None) -> float:
        tokens = torch.randint(self.model.config.vocab_size, self.batch, device=self.device)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.gpu):
            loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        before_update()
        self.optim.step()
        self.optim.zero_grad()
        return loss.item()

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
        return [int(t.view(torch.int32).sum(dtype=torch.int64)) for t in self.tensors().values()]

    def forget(self) -> None:
        """Makes the state wrong, so that a restore has to put all of it right."""
        for tensor in self.tensors().values():
            tensor.zero_()
        self.synchronize()
