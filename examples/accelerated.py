"""Fine-tunes a language model on a text file with Accelerate. Kill it, and run it again.

accelerate launch examples/accelerated.py README.md checkpoints/run1
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import stillframe.accelerate


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("location")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    options = parser.parse_args()

    set_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    optim = torch.optim.AdamW(model.parameters(), lr=5e-5)
    sched = torch.optim.lr_scheduler.LinearLR(optim, start_factor=0.1, total_iters=10)
    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text()).input_ids
    rows = torch.tensor(ids).unfold(0, options.length, options.length)
    loader = DataLoader(list(rows), batch_size=4, shuffle=True)
    model, optim, sched, loader = accelerator.prepare(model, optim, sched, loader)

    with stillframe.accelerate.Checkpointer(options.location, accelerator, every=5) as ckpt:
        for epoch in ckpt.epochs(3):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch, labels=batch).loss)
                    optim.step()
                    sched.step()
                    optim.zero_grad()
                ckpt.step()
            accelerator.print(f"epoch {epoch} ended at step {ckpt.global_step}")


if __name__ == "__main__":
    main()
