"""Learns to guess the next byte of Python's reference manual, epoch by epoch.

It has a shuffling loader with workers, gradient accumulation, an EMA of the weights, and keeps its
best epoch. Stop it in any way and run it again: it carries on, and ends on the same bits.

    python examples/epochs.py checkpoints/run2
"""

import argparse
import hashlib
import math
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe

CONTEXT, BATCH, ACCUMULATE = 8, 64, 3
TRAINING_SAMPLES, HELD_OUT_SAMPLES = 2048, 1024


def datasets() -> tuple[TensorDataset, TensorDataset]:
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    windows = text.unfold(0, CONTEXT + 1, 64)[: TRAINING_SAMPLES + HELD_OUT_SAMPLES]
    training, held_out = windows[torch.randperm(len(windows))].split(TRAINING_SAMPLES)
    return (
        TensorDataset(training[:, :-1], training[:, -1]),
        TensorDataset(held_out[:, :-1], held_out[:, -1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("location")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--every", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    training, held_out = datasets()
    loader = StatefulDataLoader(training, BATCH, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Embedding(256, 16),
        nn.Flatten(),
        nn.Linear(16 * CONTEXT, 256),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(256, 256),
    )
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    optim = torch.optim.AdamW(model.parameters(), 3e-3)
    state = {"model": model, "ema": ema, "optim": optim, "data": loader}

    with stillframe.Checkpointer(args.location, state, every=args.every, meta=args) as ckpt:
        step = ckpt.restore()
        first_epoch, batches_done = ckpt.extra.get("epoch", 0), ckpt.extra.get("batches", 0)
        best = ckpt.extra.get("best", math.inf)
        if ckpt.resumed:
            print(f"resumed in epoch {first_epoch}, after batch {batches_done}", flush=True)
        for epoch in range(first_epoch, args.epochs):
            for batches, (inputs, targets) in enumerate(loader, batches_done + 1):
                (nn.functional.cross_entropy(model(inputs), targets) / ACCUMULATE).backward()
                # Gradients are not saved, so step() belongs where none are left over.
                if batches % ACCUMULATE == 0 or batches == len(loader):
                    optim.step()
                    optim.zero_grad()
                    ema.update_parameters(model)
                    step += 1
                    ckpt.step(step, {"epoch": epoch, "batches": batches, "best": best})
                    if step % 5 == 0:
                        print(f"step {step}", flush=True)
            batches_done = 0

            with torch.no_grad():
                inputs, targets = held_out.tensors
                loss = nn.functional.cross_entropy(ema(inputs), targets).item()
            if loss < best:
                best = loss
                ckpt.save(step, {"epoch": epoch + 1, "best": best}, tag="best")
            print(f"epoch {epoch}: held-out loss {loss:.4f}, best {best:.4f}", flush=True)
        ckpt.save(step, {"epoch": args.epochs, "best": best})

    best_ema = stillframe.load(args.location, tag="best", keys=["ema"])["ema"]
    for name, weights in ("last weights", model.state_dict()), ("best EMA", best_ema):
        digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values()))
        print(f"{name}: {digest.hexdigest()}")


if __name__ == "__main__":
    main()
