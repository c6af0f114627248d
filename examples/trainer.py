"""Fine-tunes a language model on a text file with Trainer. Kill it, and run it again.

python examples/trainer.py README.md output [--lora]
"""

import argparse
from pathlib import Path

import torch
import transformers

import stillframe.transformers


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text()).input_ids)
    rows = tokens.unfold(0, options.length, options.length)

    arguments = transformers.TrainingArguments(
        options.output, num_train_epochs=3, logging_steps=5, save_steps=10, save_total_limit=2
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]
    )
    stillframe.transformers.attach(trainer, options.output / "_snapshots")
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
