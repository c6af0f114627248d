"""Under each framework, with its default settings, a run leaves a model that others can open."""

import sys

import lightning
import torch
import transformers
from accelerate import Accelerator
from finetuning import forked
from helpers import assert_same
from helpers import stillframe_command as command
from pretrained import (
    TOKENS,
    assert_as_saved,
    contents,
    export,
    llama,
    loaded,
    logits,
    lora,
    mixtral,
    tokenizer,
)
from zero import config_of, needs_deepspeed, on_zero_ranks

import stillframe.accelerate
import stillframe.lightning
import stillframe.transformers

ROWS = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 4


def test_under_trainer(location, tmp_path):
    def job():
        arguments = transformers.TrainingArguments(
            str(tmp_path / "own"), max_steps=2, learning_rate=0.1, use_cpu=True, report_to=[]
        )
        model = lora(tmp_path / "base")
        trainer = transformers.Trainer(
            model,
            arguments,
            transformers.default_data_collator,
            ROWS,
            processing_class=tokenizer(),
        )
        stillframe.transformers.attach(trainer, location)
        trainer.train()
        export(location, tmp_path / "out")
        assert_as_saved(tmp_path / "out", model, trainer.processing_class)
        assert_same(logits(loaded(tmp_path / "out")), logits(model))

    assert forked(job) is None


def test_under_accelerate(location, tmp_path):
    def job():
        accelerator, model, words = Accelerator(cpu=True), llama(), tokenizer()
        _, optim = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        state = {"tokenizer": words}
        with stillframe.accelerate.Checkpointer(location, accelerator, state=state) as ckpt:
            ckpt.restore()
            accelerator.backward(model(TOKENS, labels=TOKENS).loss)
            optim.step()
            ckpt.step()
        export(location, tmp_path / "out")
        assert_as_saved(tmp_path / "out", model, words)

    assert forked(job) is None


class Tuner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.net, self.tokenizer = model, tokenizer()

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SparingTuner(Tuner):
    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {name: weights[name] for name in weights if "lora_" in name}


def test_under_lightning(tmp_path):
    def job():
        for name, module in (
            ("all", Tuner(mixtral())),
            ("few", SparingTuner(lora(tmp_path / "b"))),
        ):
            callback = stillframe.lightning.Checkpoint(tmp_path / name)
            trainer = lightning.Trainer(
                accelerator="cpu", max_steps=2, logger=False, callbacks=[callback]
            )
            trainer.fit(module, torch.utils.data.DataLoader(ROWS))
            export(tmp_path / name, tmp_path / f"{name}-out")
            assert_as_saved(tmp_path / f"{name}-out", module.net, module.tokenizer)

    assert forked(job) is None


@needs_deepspeed
def test_under_zero_3(tmp_path):
    builds = {"mixtral": mixtral, "lora": lambda seed: lora(tmp_path / "base", seed)}
    for name, build in builds.items():
        build(0).save_pretrained(tmp_path / name)
        command("import", tmp_path / name, tmp_path / f"{name}-in", "--step", 0)

    def main(rank):
        for name, model in {name: build(1) for name, build in builds.items()}.items():
            optim = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
            engine, *_ = sys.modules["deepspeed"].initialize(
                model=model, optimizer=optim, config=config_of(3, "fp32")
            )
            with stillframe.Checkpointer(tmp_path / f"{name}-run", {"model": engine}) as ckpt:
                ckpt.start_from(tmp_path / f"{name}-in", keys=["model"])
                ckpt.save(1)

    on_zero_ranks(2, main)
    for name in builds:
        export(tmp_path / f"{name}-run", tmp_path / f"{name}-out")
        assert_same(contents(tmp_path / f"{name}-out"), contents(tmp_path / name))
