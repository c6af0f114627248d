"""One job for Trainer and one for Accelerate, on any device and however the model is spread."""

import copy
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from finetuning import KILLED, collate_at_random, die_once_durable, digest, forked, gpt2, samples
from torch.utils.data import DataLoader
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import stillframe.accelerate
from stillframe.transformers import attach

STEPS, BEST_STEP = 9, 4
FSDP2 = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}


def hybrid(replicas, shards):
    return {
        "parallelism_config": ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=shards)
    }


def allow_fsdp2(device):
    """Accelerate shards only on accelerators, though FSDP2 works on the CPU."""
    # As `accelerate launch` sets them. The older versions of Trainer have no arguments for these.
    os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE="FULL_STATE_DICT")
    own = AcceleratorState.__init__

    def init(state, *arguments, fsdp_plugin=None, **named):
        own(state, *arguments, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin:
            state.fsdp_plugin, state.distributed_type = fsdp_plugin, DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    if device == "cpu":
        AcceleratorState.__init__ = init


def of_all_ranks(value):
    found = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(found, value)
    return found


def placements_in(model):
    return {"".join(map(str, getattr(p, "placements", ""))) for p in model.state_dict().values()}


class Averaging(TrainerCallback):
    """It updates its EMA both just before the optimizer's step and after it."""

    def __init__(self, model):
        self.ema = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def on_step_end(self, *_, model, **__):
        for average, parameter in zip(self.ema.parameters(), model.parameters(), strict=True):
            average.lerp_(parameter, 0.1)

    on_pre_optimizer_step = on_step_end


@dataclass
class Job:
    """Three epochs of five batches, in three steps each."""

    location: Path
    arguments: dict = field(default_factory=dict)
    ranks: int = 2
    device: str = "cpu"

    def run(self, **options):
        return forked(partial(self.train, **options), self.ranks, self.device)

    def reach(self, step, kill_after):
        if step - 1 == kill_after:
            die_once_durable(self.location, kill_after)

    def assert_resumes_from(self, *steps):
        """Returns the outcome, which is that of an unbroken run without stillframe."""
        _, expected = self.run(attached=False)
        for step in steps:
            assert self.run(kill_after=step) == KILLED
        made, found = self.run()
        assert made == list(range(steps[-1] + 1, STEPS + 1)), made
        assert found == expected
        return found


@dataclass
class TrainerJob(Job):
    """`arguments` are TrainingArguments. It evaluates at every second step, and loads the best."""

    ema: bool = False

    def build(self, attached):
        if "fsdp" in self.arguments:
            allow_fsdp2(self.device)
        arguments = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 1e-2,
            "logging_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "use_cpu": self.device == "cpu",
            "disable_tqdm": True,
            "report_to": [],
            "save_strategy": "no",
        }
        if attached:
            arguments |= {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
            arguments |= {"metric_for_best_model": "score"}
        args = TrainingArguments(f"{self.location}-output", **arguments | self.arguments)
        rows = samples(10 * self.ranks)
        trainer = Trainer(
            gpt2(),
            args,
            train_dataset=rows,
            eval_dataset=rows[: 2 * self.ranks],
            compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - BEST_STEP)},
        )
        return trainer

    def saved_model(self, folder):
        return GPT2LMHeadModel.from_pretrained(folder, local_files_only=True)

    def train(self, attached=True, kill_after=None):
        """Returns the steps that it made, and all that should not depend on any interruption."""
        trainer, made, found = self.build(attached), [], {}
        folder = Path(f"{self.location}-{'best' if attached else 'plain'}")
        averaging = Averaging(trainer.model) if self.ema else None
        reach = self.reach

        class Watch(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                made.append(state.global_step)
                reach(state.global_step, kill_after)
                if state.global_step == BEST_STEP and not attached:
                    trainer.save_model(folder)
                if state.global_step == STEPS:
                    found["bits"] = of_all_ranks(digest(trainer.model, trainer.optimizer))

        for callback in filter(None, (averaging, Watch())):
            trainer.add_callback(callback)
        if attached:
            state = {"ema": averaging.ema} if averaging else {}
            attach(trainer, self.location, state=state, every=1)
        found["loss"] = trainer.train().training_loss
        history = trainer.state.log_history
        found["losses"] = [entry.get("loss", entry.get("eval_loss")) for entry in history]
        found["best loss"] = next(e for e in history if e.get("eval_score") == 0)["eval_loss"]
        if attached:
            assert trainer.checkpointer.stats()["dropped"] == 0
            found["best loss"] = trainer.evaluate()["eval_loss"]
            trainer.save_model(folder)
        if trainer.is_world_process_zero():
            found["saved"] = digest(self.saved_model(folder))
        found["ema"] = averaging and digest(averaging.ema)
        return made, found | {"placements": placements_in(trainer.model)}


class AcceleratedJob(Job):
    """Under FSDP2. `arguments` are the Accelerator's. It evaluates after each epoch."""

    def accelerator(self):
        allow_fsdp2(self.device)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        options = {"fsdp_plugin": plugin, "gradient_accumulation_steps": 2} | self.arguments
        return Accelerator(cpu=self.device == "cpu", **options)

    def train(self, attached=True, kill_after=None):
        accelerator, model, rows = self.accelerator(), gpt2(), samples(10 * self.ranks)
        optim = torch.optim.AdamW(model.parameters(), lr=1e-2)
        sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)
        loader = DataLoader(rows, 2, True, collate_fn=collate_at_random)
        model, optim, sched, loader = accelerator.prepare(model, optim, sched, loader)
        held_out = rows[0]["input_ids"][None].to(accelerator.device)
        made, losses, ckpt = [], [], None
        if attached:
            state = {"losses": losses}
            ckpt = stillframe.accelerate.Checkpointer(self.location, accelerator, state, every=1)
        with ckpt or nullcontext():
            for _ in ckpt.epochs(3) if ckpt else range(3):
                for batch in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch).loss)
                        optim.step()
                        sched.step()
                        optim.zero_grad()
                    if accelerator.sync_gradients:
                        made.append((ckpt.global_step if ckpt else len(made)) + 1)
                        self.reach(made[-1], kill_after)
                    if ckpt:
                        ckpt.step()
                with torch.no_grad():
                    losses.append(model(held_out, labels=held_out).loss.item())
        found = {"bits": of_all_ranks(digest(model, optim)), "losses": losses}
        return made, found | {"placements": placements_in(model)}
