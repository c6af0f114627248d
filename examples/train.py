"""Trains a small byte-level transformer on Python's own reference manual.

Stop it in any way and run it again: it carries on, and ends on the same bits.

    python examples/train.py checkpoints/run1
"""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

import torch
from torch import nn

import stillframe

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.use_deterministic_algorithms(True)

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
WIDTH, LAYERS, CONTEXT, BATCH = (768, 8, 256, 32) if GPU else (192, 4, 64, 8)
TEXT = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        hidden = self.tokens(tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


class Trainer:
    def __init__(self, steps: int) -> None:
        torch.manual_seed(0)
        self.model = Transformer().to(DEVICE)
        self.optim = torch.optim.AdamW(self.model.parameters())
        self.sched = torch.optim.lr_scheduler.OneCycleLR(self.optim, 1e-3, total_steps=steps + 1)
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched}

    def train_one_step(self) -> float:
        starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1))
        batch = TEXT[starts + torch.arange(CONTEXT + 1)].to(DEVICE).long()
        logits = self.model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        self.optim.step()
        self.optim.zero_grad()
        self.sched.step()
        return loss.item()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            for tensor in (parameter, *self.optim.state[parameter].values()):
                digest.update(tensor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("location")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--every", type=int, default=10)
    args = parser.parse_args()

    trainer = Trainer(args.steps)
    with stillframe.Checkpointer(args.location, trainer.state, every=args.every, meta=args) as ckpt:
        done = ckpt.restore()
        start = f"resumed from step {done}" if ckpt.resumed else f"starting on {DEVICE}"
        print(f"process {os.getpid()} {start}", flush=True)
        for step in range(done + 1, args.steps + 1):
            loss = trainer.train_one_step()
            ckpt.step(step)
            if step % 15 == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)
    print(f"weights and optimizer: {trainer.digest()}")


if __name__ == "__main__":
    main()
