"""Hugging Face's Trainer, killed and resumed, beside a Trainer that has no stillframe."""

import os
import re
import shutil
import signal
import struct
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import pages
import peft
import pytest
import torch
import transformers
from accelerate import DistributedType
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
from helpers import python_command, steps_in, stillframe_command
from settings import LONG
from trainer_job import TrainerJob
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import stillframe
from stillframe.transformers import attach

# Five batches an epoch, in three steps, of which the last has one batch.
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": 1e-3,
    "warmup_steps": 2,
    "logging_steps": 2,
    "save_steps": 1,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
}
KNOWN = TrainingArguments.__dataclass_fields__  # to the installed version
BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "score", "save_total_limit": 1}


class At(TrainerCallback):
    """Acts once a step's update is done, and before its snapshot."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action(control)


class Witness(TrainerCallback):
    """It draws random numbers wherever a resumed run calls it again."""

    def __init__(self):
        self.steps = []

    def on_train_begin(self, *_, **__):
        torch.rand(1)

    on_epoch_begin = on_epoch_end = on_train_begin

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)


@dataclass
class Tuning:
    location: object
    arguments: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    ranks: int = 1
    rows: int = 10
    lora: bool = False
    pretrained: bool = False
    stream: bool = False
    overflow: int = 0
    patience: int = 0
    collator: object = collate_at_random

    def trainer(self, *callbacks, kind=Trainer, **arguments):
        model = gpt2(self.pretrained)
        if self.lora:
            config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
            model = peft.get_peft_model(model, config)
        rows = samples(self.rows * self.ranks, self.pretrained)
        arguments = ARGUMENTS | self.arguments | arguments
        trainer = kind(
            model,
            TrainingArguments(f"{self.location}-output", **arguments),
            self.collator,
            Stream(rows) if self.stream else rows,
            rows[:2],
            compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - 2)},
            callbacks=[*callbacks, *[EarlyStoppingCallback(self.patience)] * bool(self.patience)],
        )
        if self.overflow:
            overflow_at(
                self.overflow, trainer.accelerator, model, lambda: trainer.state.global_step
            )
        return trainer

    def train(self, *callbacks, attached=True, resume=None, **arguments):
        """Returns the steps that it made, and all that should not depend on any interruption."""
        witness = Witness()
        trainer = self.trainer(witness, *callbacks, **arguments)
        if attached:
            attach(trainer, self.location, **self.options)
        output, state, scaler = trainer.train(resume), trainer.state, trainer.accelerator.scaler
        timings = ("runtime", "per_second", "preparation_time", "total_flos", "train_loss")
        return witness.steps, {
            "bits": digest(trainer.model, trainer.optimizer),
            "loss": output.training_loss,
            "state": (state.global_step, state.epoch, state.total_flos, state.best_global_step),
            "scaler": scaler and scaler.state_dict(),
            "log": [
                {key: repr(value) for key, value in entry.items() if not key.endswith(timings)}
                for entry in state.log_history
            ],
        }

    def run(self, *callbacks, **arguments):
        return forked(partial(self.train, *callbacks, **arguments), self.ranks)

    def plain(self, **arguments):
        if "metric_for_best_model" not in self.arguments:
            arguments = {"save_strategy": "no"} | arguments
        return self.run(attached=False, **arguments)[1]

    def kill_after(self, step, **arguments):
        """In the step that follows."""
        killer = At(step + 1, lambda _: die_once_durable(self.location, step))
        assert self.run(killer, **arguments) == KILLED

    def assert_resumes_from(self, *steps):
        expected = self.plain()
        for step in steps:
            self.kill_after(step)
        made, found = self.run()
        assert made[0] == steps[-1] + 1
        assert found == expected
        return expected


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_killed_run_ends_on_the_bits_of_an_undisturbed_one_and_of_a_plain_one(tmp_path, lora):
    arguments = {"save_steps": 2 if LONG else 1, "save_total_limit": 1}
    job = Tuning(tmp_path / "killed", arguments, lora=lora, pretrained=LONG)
    expected = job.assert_resumes_from(*(2, 6) if LONG or lora else (1, 2, 3, 4, 8))
    job.location = tmp_path / "undisturbed"
    assert job.run() == (list(range(1, 10)), expected)


EPOCHS = {"eval_strategy": "epoch", "logging_strategy": "epoch", "eval_on_start": True}
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
CASES = {
    "evaluation and logs by epoch": {"arguments": EPOCHS},
    "a scaler that skips a step": {"overflow": 3, "arguments": {"max_grad_norm": 0}},
    "a stream with no length": {"stream": True, "arguments": {"max_steps": 8}},
    "a stream that ends with a step": {"stream": True, "rows": 12, "arguments": {"max_steps": 8}},
    "batches grouped by length": {
        "arguments": {"group_by_length": True}
        if "group_by_length" in KNOWN
        else {"train_sampling_strategy": "group_by_length"}
    },
    "persistent workers": {"arguments": WORKERS | EPOCHS},
    "a scheduler that follows a metric": {
        "arguments": EPOCHS
        | {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "score"}
        | {"lr_scheduler_kwargs": {"patience": 0, "mode": "max"}}
    },
    "two ranks": {"ranks": 2, "arguments": EPOCHS},
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_at_an_epochs_end_and_in_its_middle(location, case):
    Tuning(location, **CASES[case]).assert_resumes_from(3, 5)


@pytest.mark.parametrize("case", [{}, {"lora": True}, {"ranks": 2}], ids=str)
def test_the_best_model_and_the_patience_outlive_retention_and_a_kill(location, case):
    job = Tuning(location, BEST, patience=4, **case)
    expected = job.assert_resumes_from(5)
    assert expected["state"][::3] == (6, 2)
    assert [(row.step, row.tag) for row in stillframe.snapshots(location)] == [
        (2, "best"),
        (6, None),
    ]
    made, again = job.run()
    assert (made, again["bits"]) == ([], expected["bits"])
    job.patience = 5
    assert job.run()[0] == [7]


def test_a_best_step_that_is_gone_is_given_up_with_a_warning(location, caplog):
    job = Tuning(location, BEST)
    job.kill_after(4)
    for path in location.glob("step-0000000002.*.commit.sf"):
        path.unlink()
    (_, found), said = forked(lambda: (job.train(), caplog.text))
    assert found["state"][3] == 5
    assert "step 2 of" in said and "was the best" in said


def test_the_best_by_another_metric_is_chosen_anew(location, caplog):
    Tuning(location, BEST).kill_after(4)
    job = Tuning(location, BEST | {"metric_for_best_model": "loss", "greater_is_better": True})
    (_, found), said = forked(lambda: (job.train(), caplog.text))
    assert found["state"][3] > 4
    assert "the metric for the best model has changed" in said


def test_a_finished_run_trains_no_more_until_it_is_given_more_steps(location):
    job = Tuning(location, {"lr_scheduler_type": "constant", "save_steps": 100, "max_steps": 4})
    _, first = job.run()
    made, again = job.run()
    assert (made, again["bits"], again["loss"]) == ([], first["bits"], first["loss"])
    assert len(stillframe.snapshots(location)) == 1
    assert job.run(max_steps=5)[0] == [5]
    job.options = {"fresh": True}
    assert job.run() == ([1, 2, 3, 4], first)


def test_train_again_after_ctrl_c_in_mid_step_resumes_and_is_fresh_only_once(location):
    class Interrupt(TrainerCallback):
        steps = [4]  # noqa: RUF012

        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            if state.global_step in self.steps:
                self.steps.clear()
                optimizer.scaler.unscale_(optimizer.optimizer)  # as clipping does on a GPU
                raise KeyboardInterrupt

    def twice():
        trainer = job.trainer(Witness(), Interrupt())
        attach(trainer, location, fresh=True)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        trainer.train()
        return digest(trainer.model, trainer.optimizer)

    job = Tuning(location, {"save_steps": 2}, overflow=99)
    assert forked(twice) == job.plain()["bits"]


def test_a_run_that_a_callback_stopped_goes_on(location):
    job = Tuning(location, {"save_steps": 100})
    assert (
        job.run(At(4, lambda control: setattr(control, "should_training_stop", True)))[0][-1] == 4
    )

    class Stop(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 7

    assert job.run(Stop())[0] == [5, 6, 7]
    made, found = job.run()
    assert made == [8, 9] and found["bits"] == job.plain()["bits"]


SCHEDULES = {
    "steps": ({"save_steps": 2}, {}, [2, 4, 6, 8, 9], [9]),
    "a ratio": ({"save_steps": 0.4}, {}, [4, 8, 9], [9]),
    "a limit": ({"save_steps": 2, "save_total_limit": 2}, {}, [8, 9], [9]),
    "epoch": ({"save_strategy": "epoch"}, {}, [3, 6, 9], [9]),
    "best": (BEST | {"save_strategy": "best", "save_total_limit": None}, {}, [1, 2, 9], [1, 2, 9]),
    "no": ({"save_strategy": "no"}, {}, [], []),
    "every": ({"save_steps": 2}, {"every": 5}, [5, 9], [9]),
    "a time": ({"save_steps": 2}, {"every": "10m", "compress": True}, [9], [9]),
    "a time, and the best": (
        BEST | {"load_best_model_at_end": False},
        {"every": timedelta(hours=1)},
        [2, 9],
        [1, 2, 9],
    ),
    "auto": ({"save_steps": 2}, {"every": "auto", "keep": None}, None, [9]),
}


@pytest.mark.parametrize("case", SCHEDULES)
def test_the_arguments_say_what_is_stored_and_scheduled_steps_do_not_fence(location, case):
    arguments, options, stored, fenced = SCHEDULES[case]

    def job():
        saves, save = [], stillframe.Checkpointer.save
        stillframe.Checkpointer.save = lambda *a, **k: saves.append(a[1]) or save(*a, **k)
        Tuning(location, arguments, options).train()
        return saves

    assert forked(job) == fenced
    steps = steps_in(location)
    assert steps == stored if stored is not None else steps[0] < steps[-1] == 9
    assert not os.listdir(f"{location}-output")


def test_a_callback_can_ask_for_a_snapshot(location):
    job = Tuning(location, {"save_strategy": "no"})
    job.run(At(5, lambda control: setattr(control, "should_save", True)))
    assert steps_in(location) == [5]


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_saves_and_exits(location, ranks):
    job = Tuning(location, {"save_steps": 100}, ranks=ranks)
    last = lambda: os.environ.get("RANK", "0") == str(ranks - 1)  # noqa: E731
    assert job.run(At(4, lambda _: last() and os.kill(os.getpid(), signal.SIGTERM))) == 143
    (step,) = steps_in(location)
    assert job.run() == (list(range(step + 1, 10)), job.plain())


def test_it_takes_over_from_trainers_own_checkpoint_once(location):
    job = Tuning(location, collator=None)
    _, unbroken = job.run(attached=False, save_steps=5)
    folder = f"{location}-output/checkpoint-5"
    expected = job.plain(resume=folder)
    if transformers.__version__.startswith("4."):  # Its own resume shuffles the epoch anew.
        _, expected = Tuning(location.with_name("other"), collator=None).run(resume=folder)
    assert expected["bits"] == unbroken["bits"]
    job.kill_after(7, resume=folder)
    assert steps_in(location) == [6, 7]
    assert job.run(resume=True) == ([8, 9], expected)
    shutil.rmtree(folder)
    assert job.run(resume=folder)[1]["bits"] == expected["bits"]
    job.location = location / "new"
    assert "checkpoint-5 is no folder" in refusal(job.trainer, resume_from_checkpoint=folder)


def refusal(make, **options):
    """The message with which attach() or train() refuses."""

    def job():
        trainer = make()
        with pytest.raises(stillframe.Error) as caught:
            attach(trainer, trainer.args.output_dir.removesuffix("-output"))
            trainer.train(**options)
        return str(caught.value)

    return forked(job)


def test_another_batch_size_is_refused_unless_the_position_is_given_up(location):
    job = Tuning(location)
    job.kill_after(4)
    said = refusal(partial(job.trainer, per_device_train_batch_size=1))
    assert "is 10 here, and 5 in step 4" in said and "ignore_data_skip=True" in said
    # These three epochs would have only three steps, which does not make the run a finished one.
    assert "is 2 here, and 5" in refusal(partial(job.trainer, per_device_train_batch_size=5))
    assert job.run(per_device_train_batch_size=1, ignore_data_skip=True)[0] == list(range(5, 16))


def test_what_cannot_work_is_refused_before_training(location):
    job = Tuning(location)

    def under_megatron():
        trainer = job.trainer()
        trainer.accelerator.state.distributed_type = DistributedType.MEGATRON_LM
        return trainer

    assert "Use DDP or FSDP2" in refusal(under_megatron)
    assert "hyperparameter search" in refusal(job.trainer, trial={})
    for name in KNOWN.keys() & {"auto_find_batch_size", "enable_jit_checkpoint", "save_only_model"}:
        assert refusal(partial(job.trainer, **{name: True})).startswith(name)
    assert "backward pass" in refusal(partial(job.trainer, optim="galore_adamw_layerwise"))
    assert not location.exists()


@pytest.mark.parametrize(
    "name",
    [
        "_inner_training_loop",
        "_load_callback_state",
        "_maybe_log_save_evaluate",
        "_total_loss_scalar",
    ],
)
def test_a_trainer_that_no_longer_goes_through_a_private_name_is_refused(location, name):
    def changed():
        """As if the loop had been rewritten, and the old name left behind."""
        for method in vars(Trainer).values():
            if hasattr(method, "__code__"):
                names = [word.replace(name, f"{name}_2") for word in method.__code__.co_names]
                method.__code__ = method.__code__.replace(co_names=tuple(names))
        setattr(Trainer, f"{name}_2", getattr(Trainer, name, None))
        return Tuning(location).trainer()

    said = refusal(changed)
    assert name in said and "pip install 'transformers==" in said


def test_a_private_method_that_is_gone_or_changed_is_refused(location):
    def changed(change):
        change()
        return Tuning(location).trainer()

    gone = partial(delattr, Trainer, "_save_checkpoint")
    other = partial(setattr, Trainer, "_maybe_log_save_evaluate", lambda self, tr_loss: None)
    assert "has no _save_checkpoint" in refusal(partial(changed, gone))
    assert "_maybe_log_save_evaluate() has other parameters" in refusal(partial(changed, other))


def test_a_resume_goes_on_with_the_sum_of_losses_even_if_the_next_is_not_finite(location):
    class Spoilt(Trainer):
        def training_step(self, *arguments):
            loss = super().training_step(*arguments)
            is_first = not self.accelerator.sync_gradients
            return loss * torch.nan if self.state.global_step == 3 and is_first else loss

    job = Tuning(location)
    job.kill_after(3, kind=Spoilt)
    assert job.run(kind=Spoilt)[1] == job.plain(kind=Spoilt)


def test_an_epoch_that_ends_between_two_batches_of_a_step_is_saved_after_that_step(
    location, caplog
):
    class EndEpoch(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 1 and not ended
            ended.extend([True] * control.should_epoch_stop)

    ended = []
    assert Tuning(location, {"save_strategy": "epoch"}).run(EndEpoch())[0][-1] == 7
    assert steps_in(location)[0] == 2
    by_epoch = {"save_strategy": "epoch", "eval_strategy": "epoch", "save_total_limit": None}
    job = Tuning(location.with_name("best"), BEST | by_epoch)
    said = forked(lambda: job.train(EndEpoch()) and caplog.text)
    assert steps_in(job.location)[:2] == [1, 2] and "as the best while gradients add up" in said


def test_the_summary_covers_every_start_and_a_kill_leaves_no_folder(location, monkeypatch):
    def resume():
        trainer = job.trainer()
        attach(trainer, location)
        return trainer.train().metrics

    monkeypatch.setattr(tempfile, "tempdir", str(location.parent))
    job = Tuning(location)
    job.kill_after(8)
    assert not list(location.parent.glob("stillframe-*"))
    earlier, found = stillframe.load(location)["trainer"]["seconds"], forked(resume)
    assert found["train_runtime"] > earlier
    assert found["train_steps_per_second"] * found["train_runtime"] == pytest.approx(9, rel=0.05)


def test_an_ema_in_the_state_is_resumed_bit_for_bit(location):
    found = TrainerJob(location, ranks=1, ema=True).assert_resumes_from(3, 4)
    ema = gpt2()
    untrained = digest(ema)
    ema.load_state_dict(stillframe.load(location)["ema"])
    assert found["ema"] == digest(ema) != untrained


def test_a_callback_changes_the_state_only_after_the_fence_even_in_a_skipped_step(location):
    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            events.append("callback")

    def job():
        stillframe.Checkpointer.fence = lambda _: events.append("fence")
        Tuning(location, options={"state": {"ema": gpt2()}}, overflow=3).train(Look())
        return events

    events = []
    assert forked(job) == ["fence", "callback"] * 9


def test_a_state_that_clashes_or_that_a_hook_sets_up_again_is_refused(location):
    class Reset(TrainerCallback):
        def on_train_begin(self, *_, **__):
            torch.nn.init.zeros_(ema.weight)

        def on_step_end(self, *_, **__):
            ema.weight.data += 1

    def refused(state):
        with pytest.raises(stillframe.UsageError) as caught:
            Tuning(location, options={"state": state}).train(Reset())
        return str(caught.value)

    ema = torch.nn.Linear(2, 2)
    assert "state['scaler'] has the name of a part" in forked(partial(refused, {"scaler": ema}))
    assert "Pass a dict" in forked(partial(refused, ema))
    Tuning(location, options={"state": {"ema": ema}}).run(Reset(), max_steps=2)
    assert "on_train_begin has changed state['ema']" in forked(partial(refused, {"ema": ema}))
    assert steps_in(location) == [1, 2]


def test_an_export_has_the_trainers_tokenizer(location):
    Tuning(location).run(kind=partial(Trainer, processing_class=ByT5Tokenizer()), max_steps=1)
    stillframe_command("export", location, f"{location}-model/")
    assert isinstance(AutoTokenizer.from_pretrained(f"{location}-model"), ByT5Tokenizer)


def scalars_in(folder):
    """By their tags. Each record of an event file lies between its length and two checksums."""
    from tensorboardX.proto.event_pb2 import Event

    (path,) = folder.rglob("events.out.*")
    data, found = path.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def test_the_figures_reach_tensorboard_and_neither_the_history_nor_the_console(location, capfd):
    pytest.importorskip("tensorboardX")
    job = Tuning(location, {"save_strategy": "no", "report_to": ["tensorboard"]})
    _, outcome = forked(lambda: (job.train(), print(flush=True))[0])
    found = scalars_in(location.with_name("run-output"))
    assert found["train/stillframe/at_risk_steps"] == {2: 1, 4: 3, 6: 5, 8: 7}
    assert all(0 < share < 1 for share in found["train/stillframe/goodput"].values())
    assert found["train/stillframe/lost_seconds"].keys() == found["train/loss"].keys()
    printed = capfd.readouterr().out
    assert "'loss'" in printed and "goodput" not in printed + str(outcome)


def test_the_log_history_is_stored_as_it_is_now_whatever_was_done_to_it(location):
    def job():
        def change(_):
            trainer.state.log_history[0]["note"] = "a\0$b"
            trainer.log({"odd": torch.tensor([1.5, torch.inf])})

        trainer = Tuning(location).trainer(At(7, change))
        attach(trainer, location)
        trainer.train()
        return trainer.state.log_history[:-1]

    expected = forked(job)
    expected[3]["odd"] = [1.5, torch.inf]
    assert stillframe.load(location)["trainer"]["log_history"] == expected


def test_the_pages_examples_run_and_resume(tmp_path):
    def job():
        os.chdir(tmp_path)
        names = {"model": gpt2(), "dataset": samples(10)}
        for example in pages.examples("transformers"):
            exec(example, names)
        return digest(names["model"])

    assert forked(job) == forked(job)
    assert len(stillframe.snapshots(tmp_path / "checkpoints/run1")) == 1


def test_the_example_resumes_from_memory_under_stillframe_run(tmp_path):
    code = """
        import os, runpy, sys, transformers.trainer
        class Crash(transformers.TrainerCallback):
            def on_train_begin(self, args, state, control, **_):
                self.first = state.global_step
            def on_step_end(self, args, state, control, **_):
                if (self.first, state.global_step) == (0, 6):
                    os.kill(os.getpid(), 9)
        os.environ["ACCELERATE_USE_CPU"] = "true"
        transformers.trainer.DEFAULT_CALLBACKS.append(Crash)
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    killed, alone = (example_command(tmp_path, "trainer.py", name) for name in ("killed", "alone"))
    job = python_command(code, *killed, "--lora")
    said = stillframe_command("run", "--memory-every", "1", "--", *job).stderr
    assert re.search(r"resumed from step \d \(memory\)", said), said
    forked_example([*alone, "--lora"])
    adapters = (tmp_path / name / "adapter_model.safetensors" for name in ("killed", "alone"))
    assert len({path.read_bytes() for path in adapters}) == 1


def test_weights_that_save_their_scales_as_bitsandbytes_does_are_restored(location):
    class Quantised(torch.nn.Linear):
        def __init__(self, offset):
            super().__init__(2, 2)
            self.scales, self.offset = torch.rand(2), offset

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination["weight.absmax"] = self.scales
            destination["weight.quant_state.bitsandbytes__nf4"] = torch.tensor([self.offset])

    saved, same, other = Quantised(1), Quantised(1), Quantised(2)
    stillframe.save({"model": saved}, location)
    stillframe.Checkpointer(location, {"model": same}).restore()
    assert digest(same) == digest(saved)
    with pytest.raises(stillframe.Error, match="the same base model"):
        stillframe.Checkpointer(location, {"model": other}).restore()
