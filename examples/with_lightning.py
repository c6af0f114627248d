"""Fine-tunes a language model on a text file with Lightning. Kill it, and run it again.

python examples/with_lightning.py README.md checkpoints/run3 [--devices 2]
"""

import argparse
from pathlib import Path

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

from stillframe.lightning import Checkpoint


class FineTuning(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.log("val_loss", self.training_step(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("location")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()

    L.seed_everything(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text()).input_ids)
    rows = tokens.unfold(0, options.length, options.length)
    training, held_out = DataLoader(rows[4:], 4, shuffle=True), DataLoader(rows[:4], 4)

    checkpoint = Checkpoint(options.location, monitor="val_loss", every=10, keep=2)
    trainer = L.Trainer(max_epochs=3, devices=options.devices, callbacks=[checkpoint], logger=False)
    model = FineTuning(options.model)
    trainer.fit(model, training, held_out)
    trainer.validate(model, held_out, ckpt_path="best")


if __name__ == "__main__":
    main()
