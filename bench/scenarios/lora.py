"""What the snapshots of a real LoRA fine-tune add to the store, beside what really changed."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stillframe

MODEL = "openai-community/gpt2"
SNAPSHOTS, KEEP = 14, 10
TEXT = Path(__file__).parents[2] / "README.md"


@dataclass
class Sizes:
    frozen: int
    changed: list[int]  # by each snapshot from the third on
    added: list[int]
    seconds: list[float]  # until durable, for every snapshot
    retained: int
    keep: int = KEEP


def _tensors(model: torch.nn.Module, optim: torch.optim.Optimizer) -> list[torch.Tensor]:
    moments = (value for state in optim.state.values() for value in state.values())
    return [tensor.detach() for tensor in (*model.parameters(), *moments)]


def measure_lora(directory: Path) -> Sizes:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt").input_ids
    base = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).train()
    optim = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    sizes = Sizes(sum(p.nbytes for p in model.parameters() if not p.requires_grad), [], [], [], 0)
    location, state, before = directory / "lora", {"model": model, "optim": optim}, []
    with stillframe.Checkpointer(location, state, every=1, keep=KEEP) as ckpt:
        for step, batch in enumerate(tokens.to(device).split(32, dim=1)[:SNAPSHOTS], 1):
            model(batch, labels=batch).loss.backward()
            optim.step()
            optim.zero_grad()
            ckpt.step(step)
            ckpt.wait()
            sizes.seconds.append(ckpt.stats()["durable_seconds"])
            now = _tensors(model, optim)
            if step > 2:
                pairs = zip(now, before, strict=True)
                sizes.changed.append(sum(a.element_size() * int((a != b).sum()) for a, b in pairs))
                files = location.glob(f"step-{step:010d}.*")
                sizes.added.append(sum(path.stat().st_size for path in files))
            before = [tensor.clone() for tensor in now]
    sizes.retained = sum(path.stat().st_size for path in location.iterdir())
    shutil.rmtree(location)
    return sizes
