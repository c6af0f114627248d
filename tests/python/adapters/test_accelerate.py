"""A loop with Accelerate, killed and resumed, beside one that has no stillframe."""

import os
import signal
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import pages
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from finetuning import (
    KILLED,
    Stream,
    collate_at_random,
    die_once_durable,
    digest,
    example_command,
    forked,
    forked_example,
    gpt2,
    overflow_at,
    samples,
)
from helpers import steps_in, stillframe_command
from settings import LONG
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import AutoTokenizer, ByT5Tokenizer

import stillframe
from stillframe.accelerate import Checkpointer


@dataclass
class Loop:
    """Five batches an epoch, in three steps, and then an evaluation."""

    location: object
    every: int = 1
    ranks: int = 1
    pretrained: bool = False
    overflow: int = 0
    config: dict = field(default_factory=dict)
    loader: object = lambda rows: DataLoader(rows, 2, True, collate_fn=collate_at_random)

    def parts(self):
        model, rows = gpt2(self.pretrained), samples(10 * self.ranks, self.pretrained)
        optim = torch.optim.AdamW(model.parameters(), lr=1e-3)
        sched = torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)
        return model, optim, sched, self.loader(rows), DataLoader(rows[:2], 1)

    def prepare(self):
        config = DataLoaderConfiguration(**self.config)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)
        parts, self.steps = self.parts(), 0
        if self.overflow:
            overflow_at(self.overflow, accelerator, parts[0], lambda: self.steps)
        return accelerator, *accelerator.prepare(*parts)

    def train(self, attached=True, at_step=lambda step: None, after_epoch=lambda ckpt: None):
        """Returns the steps that it made, and all that should not depend on any interruption."""
        accelerator, model, optim, sched, loader, held_out = self.prepare()
        losses, made = [], []
        options = {"every": self.every, "keep": 1}
        ckpt = attached and Checkpointer(self.location, accelerator, {"losses": losses}, **options)
        with ckpt or nullcontext():
            for _ in ckpt.epochs(3) if ckpt else range(3):
                self.steps = ckpt.global_step if ckpt else self.steps
                for batch in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch).loss)
                        optim.step()
                        sched.step()
                        optim.zero_grad()
                    if accelerator.sync_gradients:
                        self.steps += 1
                        made.append(self.steps)
                        at_step(self.steps)
                    if ckpt:
                        ckpt.step()
                with torch.no_grad():
                    losses += [model(**batch).loss.item() for batch in held_out]
                after_epoch(ckpt)
        scaler = accelerator.scaler and accelerator.scaler.state_dict()
        return made, (digest(model, optim), losses, sched.get_last_lr(), scaler)

    def run(self, **options):
        return forked(partial(self.train, **options), self.ranks)

    def kill_after(self, step, **options):
        def die(now):
            if now == step + 1:
                die_once_durable(self.location, step)

        assert self.run(at_step=die, **options) == KILLED

    def assert_resumes_from(self, *steps, **options):
        _, expected = self.run(attached=False)
        for step in steps:
            self.kill_after(step, **options)
        made, found = self.run(**options)
        assert made[0] == steps[-1] + 1
        assert found == expected
        return expected


def test_a_killed_run_ends_on_the_bits_of_an_undisturbed_one_and_of_a_plain_one(tmp_path):
    job = Loop(tmp_path / "killed", every=2 if LONG else 1, pretrained=LONG)
    expected = job.assert_resumes_from(*(2, 6) if LONG else (1, 2, 3, 4, 8))
    last = stillframe.snapshots(job.location)
    assert job.run() == ([], expected)
    assert stillframe.snapshots(job.location) == last
    job.location = tmp_path / "undisturbed"
    assert job.run() == (list(range(1, 10)), expected)


def weighted(rows):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(rows, 2, sampler=WeightedRandomSampler([1] * 10, 10, generator=generator))


def augmenting(rows, shuffle=True, **options):
    return DataLoader(rows, 2, shuffle, num_workers=2, collate_fn=collate_at_random, **options)


def streaming(rows):
    options = {"persistent_workers": True, "drop_last": True}
    return augmenting(Stream(rows[:7]), False, **options)


CASES = {
    "a scaler that skips a step": {"overflow": 3},
    "a seedable sampler": {"config": {"use_seedable_sampler": True}},
    "a sampler with its own generator": {"loader": weighted},
    "a stream": {"loader": lambda rows: DataLoader(Stream(rows), 2, collate_fn=collate_at_random)},
    "persistent workers": {"loader": partial(augmenting, persistent_workers=True)},
    "workers": {"loader": augmenting},
    "two ranks": {"ranks": 2},
    "two ranks on one stream": {"ranks": 2, "loader": lambda rows: DataLoader(Stream(rows), 2)},
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_at_an_epochs_last_batch_and_in_its_middle(location, case):
    Loop(location, **CASES[case]).assert_resumes_from(3, 5)


@pytest.mark.parametrize("options", [{}, {"loader": streaming}])
def test_a_save_after_the_inner_loop_resumes_at_the_next_epoch(location, options):
    job = Loop(location, every=100, **options)
    job.assert_resumes_from(3, after_epoch=lambda ckpt: ckpt and ckpt.save())


def test_persistent_workers_on_a_stream_resume_in_a_later_epoch(location):
    Loop(location, loader=streaming).assert_resumes_from(4, 5)


def test_batches_out_of_order_are_refused_in_a_new_run(location):
    job = Loop(location, loader=partial(augmenting, in_order=False))
    assert "data has in_order=False" in refusal(job.train)


def test_a_stream_with_another_batch_size_is_refused(location):
    job = Loop(location, loader=lambda rows: DataLoader(Stream(rows), 2))
    job.kill_after(1)
    job.loader = lambda rows: DataLoader(Stream(rows), 1)
    assert "data has 1 as its batch size" in refusal(job.train, stillframe.MismatchError)


@pytest.mark.parametrize("then", ["go on", "save", "restore"])
def test_after_ctrl_c_no_batch_is_lost_or_counted_twice(location, then):
    def job(*interruptions):
        # Only the shuffle draws numbers, since a step that is cut short has drawn its own.
        loop = Loop(location, overflow=99, loader=lambda rows: DataLoader(rows, 2, True))
        accelerator, model, _, _, loader, _ = loop.prepare()
        optim = accelerator.prepare(torch.optim.SGD(model.eval().parameters(), 0.1, fused=True))
        left = list(interruptions)

        def reach(place):
            if left and left[0] == (place, ckpt.global_step):
                left.pop(0)
                raise KeyboardInterrupt

        def train():
            for _ in ckpt.epochs(3):
                for batch in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch).loss)
                        reach("backward")
                        optim.step()
                        optim.zero_grad()
                    ckpt.step()
                reach("evaluation")

        optim.optimizer.register_step_pre_hook(lambda *_: reach("optimizer"))
        ckpt = Checkpointer(location, accelerator, every=1 if then == "restore" else 99, fresh=True)
        for _ in interruptions:
            with pytest.raises(KeyboardInterrupt):
                train()
            if then == "save":
                ckpt.save()
            if then != "go on":
                ckpt = Checkpointer(location, accelerator, every=1 if then == "restore" else 99)
        train()
        return digest(model), ckpt.global_step

    places = [("backward", 1), ("backward", 1), ("evaluation", 3), ("optimizer", 4)]
    assert forked(partial(job, *places)) == forked(job)


def test_batches_that_are_done_are_not_loaded_again(location):
    loaded = []

    def collate(rows):
        loaded.append(rows)
        return collate_at_random(rows)

    job = Loop(location, loader=lambda rows: DataLoader(rows * 4, 2, True, collate_fn=collate))
    job.kill_after(8)
    counts = []
    assert forked(lambda: job.train(at_step=lambda _: counts.append(len(loaded))) and counts[0]) < 9


def test_sigterm_saves_and_exits(location):
    job = Loop(location, every=100)
    assert job.run(at_step=lambda step: step == 5 and os.kill(os.getpid(), signal.SIGTERM)) == 143
    assert steps_in(location) == [5]
    assert job.run() == ([6, 7, 8, 9], job.run(attached=False)[1])


def test_the_stored_optimizer_is_the_one_that_runs_the_fence_at_each_real_step(location):
    def job():
        hooked, stored = {}, []
        register_optimizer_step_pre_hook(lambda optim, *_: hooked.update({loop.steps + 1: optim}))
        loop.train(after_epoch=lambda ckpt: stored.append(ckpt._source.state["optim"]))
        return [step for step, optim in hooked.items() if optim is stored[0]]

    loop = Loop(location, overflow=3)
    assert forked(job) == [1, 2, 4, 5, 6, 7, 8, 9]


def test_an_order_that_does_not_repeat_gets_a_warning(location, caplog):
    job = Loop(location)
    job.kill_after(1)
    job.loader = lambda rows: DataLoader(rows[::-1], 2, True, collate_fn=collate_at_random)
    assert "starts with another batch" in forked(lambda: job.train() and caplog.text)


def test_a_save_while_gradients_add_up_gets_a_warning(location, caplog):
    def job():
        accelerator, model, *_ = Loop(location).prepare()
        with Checkpointer(location, accelerator) as ckpt, accelerator.accumulate(model):
            ckpt.save()
        return caplog.text

    assert "while gradients add up" in forked(job)


def test_a_restore_leaves_the_gradients_of_a_model_that_it_skips(location):
    def job():
        accelerator, model, _, _, loader, _ = Loop(location).prepare()
        with Checkpointer(location, accelerator) as ckpt:
            ckpt.save()
            accelerator.backward(model(**next(iter(loader))).loss)
            have_gradients = []
            for skip in (["model"], []):
                ckpt.restore(skip=skip)
                have_gradients.append({p.grad is not None for p in model.parameters()})
        return have_gradients

    assert forked(job) == [{True}, {False}]


def test_an_export_has_the_tokenizer_in_the_state(location):
    def job():
        accelerator, *_ = Loop(location).prepare()
        with Checkpointer(location, accelerator, {"tokenizer": ByT5Tokenizer()}) as ckpt:
            ckpt.save()

    assert forked(job) is None
    stillframe_command("export", location, f"{location}-model/")
    assert isinstance(AutoTokenizer.from_pretrained(f"{location}-model"), ByT5Tokenizer)


def refusal(action, kind=stillframe.UsageError):
    def job():
        with pytest.raises(kind) as caught:
            action()
        return str(caught.value)

    return forked(job)


def test_a_loader_that_has_changed_its_length_is_refused_unless_it_is_skipped(location):
    job = Loop(location)
    job.kill_after(5)
    job.loader = lambda rows: DataLoader(rows, 1)
    assert "data has 10 batches here, and 5" in refusal(job.train, stillframe.MismatchError)
    job.loader = lambda rows: DataLoader(Stream(rows[:4]), 2)
    assert "skip=['data']" in refusal(job.train, stillframe.MismatchError)

    def skipping():
        accelerator, *_, loader, _ = job.prepare()
        ckpt = Checkpointer(location, accelerator)
        return ckpt.restore(skip=["data"]), next(ckpt.epochs(3)), len([*iter(loader)])

    assert forked(skipping) == (5, 1, 2)


def test_mistakes_are_refused_with_the_remedy(location):
    def mistakes():
        def refused(remedy, action, *arguments):
            with pytest.raises(stillframe.UsageError, match=remedy):
                action(*arguments)

        accelerator, model, *_ = Loop(location).prepare()
        refused("The order is", Checkpointer, accelerator, location)
        refused("after prepare", Checkpointer, location, Accelerator(cpu=True))
        refused("rename it", Checkpointer, location, accelerator, {"model": model})
        ckpt = Checkpointer(location, accelerator)
        for _ in ckpt.epochs(1):
            refused("leave epochs", ckpt.step)
            break
        accelerator.prepare(torch.nn.Linear(1, 1))
        refused("after the last prepare", ckpt.step)
        accelerator.dataloader_config.use_stateful_dataloader = True
        accelerator.prepare(DataLoader([1]))
        refused("use_stateful_dataloader off", Checkpointer, location, accelerator)
        del accelerator._schedulers
        refused("no _schedulers.*accelerate==", Checkpointer, location, accelerator)
        accelerator.state.distributed_type = DistributedType.MEGATRON_LM
        refused("Use DDP or FSDP2", Checkpointer, location, accelerator)

    assert forked(mistakes) is None
    assert steps_in(location) == []


def test_the_pages_examples_run_and_resume(tmp_path):
    def job():
        os.chdir(tmp_path)
        parts = Loop(None).parts()
        names = dict(zip(("model", "optim", "sched", "loader"), parts, strict=False))
        for example in pages.examples("accelerate"):
            exec(example, names)
        return digest(names["model"])

    assert forked(job) == forked(job)
    assert steps_in(tmp_path / "checkpoints/run2") == [4, 8, 10]


def test_the_example_runs(tmp_path):
    forked_example(example_command(tmp_path, "accelerated.py", "run"))
    assert steps_in(tmp_path / "run") == [5, 10, 12]
