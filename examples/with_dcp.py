"""Fine-tunes a sharded language model, and saves with torch.distributed.checkpoint.

Kill it, and run it again on any number of ranks:

    torchrun --nproc-per-node 2 examples/with_dcp.py README.md checkpoints/run4
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from stillframe.dcp import Reader, Writer


class Training:
    def __init__(self, name: str) -> None:
        self.model = fully_shard(transformers.AutoModelForCausalLM.from_pretrained(name).train())
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=5e-5)

    def state_dict(self) -> dict[str, Any]:
        weights, moments = get_state_dict(self.model, self.optim)
        return {"model": weights, "optim": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("location")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    saving_group = dist.new_group(backend="gloo")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text()).input_ids)
    rows = tokens.unfold(0, options.length, options.length)

    training = Training(options.model)
    state, saving, reader = {"training": training}, None, Reader(options.location)
    if reader.step is not None:
        dcp.load(state, storage_reader=reader)
    for step in range((reader.step or 0) + 1, options.steps + 1):
        # The batch and the dropout follow from the step, so neither needs saving.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = rows[torch.randint(len(rows), (4,))].to(training.model.device)
        loss = training.model(batch, labels=batch).loss
        loss.backward()
        training.optim.step()
        training.optim.zero_grad()
        if step % 10 == 0 or step == options.steps:
            if saving:
                saving.result()
            writer = Writer(options.location, step, keep=2)
            saving = dcp.async_save(state, storage_writer=writer, process_group=saving_group)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if saving:
        saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
