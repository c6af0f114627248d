"""Lightning's Trainer, stopped and resumed, beside a Trainer that has no stillframe."""

import csv
import logging
import os
import random
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pages
import pytest
import torch
from finetuning import (
    KILLED,
    die_once_durable,
    digest,
    example_command,
    forked,
    forked_example,
    gpt2,
    samples,
)
from helpers import assert_same, bits, copy_of, flip_bit, run_python, steps_in, stored_file
from lightning.pytorch import callbacks, loggers, plugins, strategies
from lightning.pytorch.plugins.environments import LightningEnvironment
from settings import LONG
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe
from stillframe._arrays.torch import objects
from stillframe.lightning import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# Five batches an epoch, in three steps, of which the last has one batch.
ROWS = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
TRAINER = {
    "accelerator": "cpu",
    "max_epochs": 3,
    "accumulate_grad_batches": 2,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(4) + random.random()


class Shuffled(IterableDataset):
    """It has neither a length nor a state."""

    def __iter__(self):
        return (ROWS[at] for at in torch.randperm(len(ROWS)))


class Endless(IterableDataset):
    """Each epoch goes on where the last one stopped."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield ROWS[0] * self.position / 10

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Rolling:
    """A loader of its own kind, which heeds a loaded state only at its next batch."""

    epoch = position = skip = 0

    def __len__(self):
        return 5

    def __iter__(self):
        start, self.skip = self.skip, 0
        self.epoch += not start
        for self.position in range(start + 1, 6):
            yield ROWS.roll(self.epoch, 0).split(2)[self.position - 1]

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        self.epoch, self.skip = state["epoch"], state["position"]


def shuffled(kind=DataLoader, rows=None, **options):
    return kind(Noisy() if rows is None else rows, 2, shuffle=True, **options)


class Model(L.LightningModule):
    """Its hooks draw random numbers, so one that is skipped or repeated changes the weights."""

    def __init__(self, loader=shuffled, validation=None, plateau="val"):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.Linear(8, 4))
        self.register_buffer("drift", torch.zeros(()))
        self.train_dataloader, self.plateau = loader, plateau
        self.val_dataloader = validation or (lambda: DataLoader(ROWS[:4], 2))
        self.events = []

    def note(self, *event):
        self.drift += torch.rand(())
        self.events.append((self.global_step, self.current_epoch, *event))

    def loss(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.net(batch) - batch).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True, batch_size=2)
        self.note("batch", batch_idx, loss.item(), self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def on_train_epoch_start(self):
        self.note("epoch start")

    def on_train_batch_end(self, *_):
        self.note("batch end", self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_validation_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.note("validation")

    def on_train_epoch_end(self):
        self.note("epoch end", {k: float(v) for k, v in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
        return [optimizer], [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9)},
            {"scheduler": plateau, "monitor": self.plateau, "strict": False},
        ]


class Manual(Model):
    """Two optimizers, of which one steps at every second batch, and one at every fourth."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer, period in zip(self.optimizers(), (2, 4), strict=True):
            if (batch_idx + 1) % period == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.net[0], self.net[1:])]


class Bare(Model):
    """It has one scheduler, and steps behind Lightning's back."""

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.optimizer.step(optimizer_closure)

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[1:2]


class Distilled(Model):
    """It learns from an EMA of itself, and from a frozen model that each start builds anew."""

    def __init__(self):
        super().__init__()
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.8))
        self.ema.requires_grad_(False).eval()
        self.reference = nn.Linear(4, 4).requires_grad_(False)

    def loss(self, batch):
        return (self.net(batch) - self.ema(batch) - self.reference(batch)).square().mean()

    def on_train_batch_end(self, *_):
        self.ema.update_parameters(self.net)


class Average(L.Callback):
    """An EMA outside the model, which takes the weights' place after each epoch."""

    def setup(self, trainer, module, stage):
        self.ema = AveragedModel(module.net, multi_avg_fn=get_ema_multi_avg_fn(0.8))

    def on_train_batch_end(self, trainer, module, *_):
        self.ema.update_parameters(module.net)

    def on_train_epoch_end(self, trainer, module):
        module.net.load_state_dict(self.ema.module.state_dict())

    def state_dict(self):
        return self.ema.state_dict()

    def load_state_dict(self, state):
        self.ema.load_state_dict(state)


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class At(L.Callback):
    """Acts at the start of the first batch after `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and self.action:
            action, self.action = self.action, None
            action()


def trainer_with(*given, **options):
    return L.Trainer(callbacks=list(given), enable_checkpointing=bool(given), **TRAINER | options)


def fit(*given, model=Model, seed=0, path=None, others=list, **options):
    """Returns the bits that it ends on, and the events. Callables in `options` make the values."""
    torch.manual_seed(seed)
    random.seed(seed)
    options = {name: value() if callable(value) else value for name, value in options.items()}
    checkpoints = [callback for callback in given if isinstance(callback, callbacks.Checkpoint)]
    options |= {"enable_checkpointing": bool(checkpoints), "callbacks": [*others(), *given]}
    trainer, module = L.Trainer(**TRAINER | options), model()
    trainer.fit(module, ckpt_path=path)
    ending = [digest(module, optimizer) for optimizer in trainer.optimizers]
    return (ending, trainer.global_step, trainer.precision_plugin.state_dict()), module.events


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    return [plugins.MixedPrecision("16-mixed", "cpu", scaler)]


def on(loader, **options):
    return {"model": partial(Model, loader, **options)}


WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
LASTING = WORKER | {"persistent_workers": True}
CASES = {
    "a shuffled loader": {"enable_progress_bar": True},
    "a loader's own generator": on(lambda: shuffled(generator=torch.Generator().manual_seed(1))),
    "a stateful loader": on(partial(shuffled, StatefulDataLoader)),
    "another stateful loader": on(Rolling),
    "two loaders": on(lambda: [shuffled(), shuffled()]),
    "a shorter loader that cycles": on(lambda: [shuffled(), shuffled(rows=ROWS[:4])]),
    "one that cycles beside a stream": on(
        lambda: [DataLoader(Shuffled(), 2), shuffled(rows=Subset(Noisy(), range(4)))]
    ),
    "a stateful loader with PyTorch's sampler": on(
        lambda: StatefulDataLoader(Noisy(), 2, sampler=RandomSampler(ROWS))
    ),
    "persistent workers in short epochs": on(partial(shuffled, **LASTING))
    | {"limit_train_batches": 3},
    "no length": on(lambda: DataLoader(Shuffled(), 2)),
    "a stream": on(lambda: StatefulDataLoader(Endless(), 2))
    | {"max_steps": 5, "val_check_interval": 4},
    "a stream in epochs": on(lambda: StatefulDataLoader(Endless(), 2)) | {"limit_train_batches": 3},
    "reloading": {"reload_dataloaders_every_n_epochs": 2},
    "max_steps": {"max_steps": 8, "check_val_every_n_epoch": 2},
    "validation in mid-epoch": {"val_check_interval": 2},
    "a plateau of the epoch's mean": on(shuffled, plateau="train_epoch"),
    "a gradient scaler": {"plugins": scaled},
    "manual optimization": {"model": Manual, "accumulate_grad_batches": 1},
    "stochastic weight averaging": {
        "others": lambda: [callbacks.StochasticWeightAveraging(0.01, 2)],
        "model": Bare,
    },
    "an EMA and a reference model as submodules": {"model": Distilled},
    "an EMA in a callback": {"others": lambda: [Average()]},
    "early stopping": {"others": lambda: [callbacks.EarlyStopping("val", 9, patience=1)]},
    "changing accumulation": {
        "others": lambda: [callbacks.GradientAccumulationScheduler({0: 3, 1: 2})],
        "accumulate_grad_batches": 1,
    },
    "persistent workers": on(
        partial(shuffled, **LASTING), validation=lambda: DataLoader(Noisy(), 5, **LASTING)
    )
    | {"num_sanity_val_steps": 0},
}
if hasattr(callbacks, "WeightAveraging"):  # from Lightning 2.6
    CASES["weight averaging"] = {"others": lambda: [callbacks.WeightAveraging()]}
if LONG:
    CASES["workers"] = on(partial(shuffled, **WORKER))
    CASES["stateful workers"] = on(partial(shuffled, StatefulDataLoader, **WORKER))
    CASES["persistent stateful workers"] = on(partial(shuffled, StatefulDataLoader, **LASTING))


@pytest.fixture(autouse=True)
def quiet(caplog, tmp_path, monkeypatch):
    caplog.set_level(logging.WARNING, "lightning.pytorch")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumed_from_any_step_does_what_one_without_stillframe_does(location, case):
    ending, events = fit(**CASES[case])
    saving = partial(Checkpoint, location, every=1, keep=None)
    assert fit(saving(), **CASES[case]) == (ending, events)
    steps = sorted(set(steps_in(location)))
    assert len(steps) >= 4
    for step in steps[-1:] + steps[:-1] if LONG else [steps[-1], *steps[1:4]]:
        # Each resumes from what the resumed run before it saved.
        found, later = fit(saving(), seed=step, path=f"step={step}", **CASES[case])
        assert later == events[len(events) - len(later) :], step
        # A run that is over calls no hook, and these change the model after their last batch.
        over = step == steps[-1] and case.endswith(("averaging", "max_steps", "a stream"))
        assert found == ending or over, step
        assert all(event[0] >= step for event in later)


def test_the_figures_reach_the_loggers_at_their_interval_and_stay_out_of_the_run(location):
    def logged(name, key):
        with open(f"{name}/lightning_logs/version_0/metrics.csv") as file:
            return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row[key]}

    def logging_to(*names):
        return {"logger": list(map(loggers.CSVLogger, names)), "log_every_n_steps": 2}

    assert fit(Checkpoint(location, every=99), **logging_to("one", "two")) == fit()
    for name in ("one", "two"):
        assert list(logged(name, "train_step")) == [1, 3, 5, 7]
        assert logged(name, "stillframe/at_risk_steps") == {1: 1, 3: 3, 5: 5, 7: 7}
        assert all(0 < share <= 1 for share in logged(name, "stillframe/goodput").values())
        lost = list(logged(name, "stillframe/lost_seconds").values())
        assert lost == sorted(lost) and lost[-1] > 0


def test_a_run_that_stopped_early_in_its_first_epoch_stays_ended(location):
    def stopping():
        return [callbacks.EarlyStopping("val", stopping_threshold=1e9)]

    for _ in range(2):
        (_, step, _), events = fit(Checkpoint(location), others=stopping, val_check_interval=2)
        assert step == 1
    assert events == []


def test_batches_out_of_order_are_refused_in_a_new_run_alone(location, caplog):
    unordered = on(partial(shuffled, **WORKER, in_order=False))
    with pytest.raises(stillframe.UsageError, match="the training loader has in_order=False"):
        fit(Checkpoint(location), **unordered)
    fit(Checkpoint(location), max_epochs=1)
    fit(Checkpoint(location), max_epochs=2, **unordered)
    assert "in_order=False" in caplog.text


def test_another_kind_of_sampler_starts_the_epoch_over(location, caplog):
    fit(Checkpoint(location), max_steps=1)
    _, events = fit(Checkpoint(location), max_steps=2, **on(lambda: DataLoader(Noisy(), 2)))
    assert "SequentialSampler as its sampler" in caplog.text
    assert next(event[3] for event in events if event[2] == "batch") == 0


def test_a_run_that_ended_in_mid_epoch_goes_on_as_a_longer_one(location):
    fit(Checkpoint(location), max_steps=4)
    assert fit(Checkpoint(location), seed=1)[0] == fit()[0]


def test_a_best_snapshot_between_optimizer_steps_keeps_the_gradients(location):
    options = {"val_check_interval": 3, "limit_val_batches": 1}
    with pytest.raises(ZeroDivisionError):
        fit(Checkpoint(location, monitor="val", every=99), At(2, lambda: 1 / 0), **options)
    assert stillframe.load(location, tag="best")["stillframe"]["gradients"]
    assert fit(Checkpoint(location, monitor="val"), seed=1, **options)[0] == fit(**options)[0]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_best_and_last_load_what_lightnings_own_do(location, mode):
    own = callbacks.ModelCheckpoint("own", monitor="val", mode=mode)
    last = callbacks.ModelCheckpoint("own", "last")
    fit(own, last)
    ours = partial(Checkpoint, location, monitor="val", mode=mode, keep=1)
    fit(ours(), max_epochs=2)
    fit(resumed := ours(), path="last")
    assert resumed.best_model_score == own.best_model_score.item()

    for name, path in {"best": own.best_model_path, "last": last.best_model_path}.items():
        for way in ("validate", "test"):
            model = Model()
            getattr(trainer_with(ours()), way)(model, DataLoader(ROWS), name, verbose=False)
            assert_same(dict(model.state_dict()), dict(torch.load(path)["state_dict"]))
    trainer = trainer_with(ours(), max_epochs=torch.load(own.best_model_path)["epoch"] + 1)
    trainer.fit(model := Model(), ckpt_path="best")
    model.drift.zero_()
    trainer.test(dataloaders=DataLoader(ROWS), verbose=False)
    assert model.drift == torch.load(own.best_model_path)["state_dict"]["drift"]


def test_a_snapshot_is_a_lightning_checkpoint_with_all_that_hooks_put_there(location, caplog):
    class Hooked(Model):
        def __init__(self, width=3, folder=Path("data")):
            super().__init__()
            self.save_hyperparameters()
            self.loaded = None

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = checkpoint["state_dict"].pop("drift") + 1

        def on_load_checkpoint(self, checkpoint):
            self.loaded = checkpoint["state_dict"]["drift"] = checkpoint["mine"] - 1

    class Data(L.LightningDataModule):
        seen = 0

        def train_dataloader(self):
            return shuffled()

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    model, data = Hooked(width=5), Data()
    data.seen = 7
    trainer_with(Checkpoint(location), max_epochs=1).fit(model, data)
    assert caplog.text.count("hyper_parameters['folder'] is a PosixPath") == 1
    assert stillframe.snapshots(location)[-1].meta == {"width": 5, "folder": "data"}

    torch.save(stillframe.load(location), "left.ckpt")
    left = Hooked.load_from_checkpoint("left.ckpt")
    assert left.hparams == {"width": 5, "folder": "data"}
    assert torch.equal(left.net[0].weight, model.net[0].weight)
    trainer_with(Checkpoint(location), max_epochs=1).fit(again := Hooked(), data := Data())
    assert (data.seen, again.loaded) == (7, model.drift + 1 - 1)


def test_a_file_starts_a_run_and_its_snapshots_then_come_first(location, caplog):
    fit(own := callbacks.ModelCheckpoint("own"), max_epochs=1)
    first, events = fit(Checkpoint(location), path=own.best_model_path, max_epochs=2)
    assert events[0][:2] == (3, 1)
    assert fit(Checkpoint(location), path=own.best_model_path, max_epochs=2) == (first, [])
    assert "fresh=True" not in caplog.text
    assert fit(Checkpoint(location, fresh=True), max_epochs=1)[1][0] == (0, 0, "epoch start")


def test_a_second_fit_goes_on_from_the_model_as_it_is(location):
    trainer, model = trainer_with(Checkpoint(location, fresh=True), max_epochs=1), Model()
    trainer.fit(model)
    model.drift += 1000
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    assert stillframe.load(location)["state_dict"]["drift"] == model.drift > 1000
    assert not any(row.abandoned for row in stillframe.snapshots(location))


@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_before_optimizer_step", 4), ("on_validation_batch_end", 9)],
)
def test_a_fit_after_one_that_failed_resumes_exactly(location, caplog, hook, step):
    def fail(*_):
        if trainer.global_step == step:
            delattr(model, hook)
            raise ZeroDivisionError

    ((expected,), *_), events = fit(plugins=scaled)
    torch.manual_seed(0)
    random.seed(0)
    trainer = trainer_with(Checkpoint(location, every=2, fresh=True), plugins=scaled())
    setattr(model := Model(), hook, fail)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model)
    trainer.fit(model)
    assert (digest(model, *trainer.optimizers), model.events[-3:]) == (expected, events[-3:])
    assert ("back from step 9" in caplog.text) == (step == 9)


def test_a_second_ctrl_c_ends_the_wait_for_the_store(location):
    def job():
        def wait(_):
            signal.raise_signal(signal.SIGINT)
            waited.append(True)

        def interrupt():
            stillframe.Checkpointer.wait = wait
            raise KeyboardInterrupt

        waited = []
        with pytest.raises(SystemExit):
            fit(Checkpoint(location), At(1, interrupt))
        return waited

    assert forked(job) == []


def test_a_second_fit_with_another_model_does_not_bury_the_run_under_it(location):
    trainer, first, second = trainer_with(Checkpoint(location), max_epochs=1), Model(), Model()
    trainer.fit(first)
    trainer.fit(second)
    assert_same(dict(second.state_dict()), dict(first.state_dict()))


def test_the_best_score_comes_only_from_the_run_that_is_resumed(location):
    trainer = trainer_with(saving := Checkpoint(location, monitor="val", every=1, keep=None))
    trainer.fit(model := Model())
    best = saving.best_model_score
    trainer.validate(model, ckpt_path="step=1", verbose=False)
    assert saving.best_model_score == best

    elsewhere = stillframe.load(location, 3)
    elsewhere["callbacks"]["Checkpoint"]["best"] = -1.0
    torch.save(elsewhere, "other.ckpt")
    fit(Checkpoint("new", monitor="val"), path="other.ckpt", max_epochs=2)
    assert [row.step for row in stillframe.snapshots("new") if row.tag == "best"] == [6]


def test_a_damaged_snapshot_is_passed_over(location):
    ending, _ = fit(Checkpoint(location, every=4), max_steps=6)
    flip_bit(stored_file(location, 6, "data"), 1)
    found, events = fit(Checkpoint(location), seed=1, max_steps=6)
    assert (found, events[0][0]) == (ending, 4)


def test_other_data_starts_the_epoch_over_and_says_so(location, caplog):
    fit(Checkpoint(location), max_steps=4)
    _, events = fit(Checkpoint(location), **on(lambda: DataLoader(ROWS, 5)))
    assert events[0][:4] == (4, 1, "batch", 0)
    assert "5 batches then and 2 now, " in caplog.text and "this epoch starts over" in caplog.text


def test_a_stream_in_other_batches_starts_the_epoch_over_and_says_so(location, caplog):
    fit(Checkpoint(location), max_steps=1, **on(lambda: DataLoader(Shuffled(), 2)))
    _, events = fit(Checkpoint(location), max_steps=2, **on(lambda: DataLoader(Shuffled(), 3)))
    assert events[0][:4] == (1, 0, "batch", 0)
    assert "[2] samples in a batch then and [3] now" in caplog.text


@pytest.mark.parametrize("hooked", [False, True])
def test_parameters_and_optimizer_are_read_in_place(location, hooked):
    """Only what is known to be trained has its copy overlapped, and is watched for divergence."""

    class Hook(L.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["mine"] = len(checkpoint["state_dict"])

    for poison in ("weight", "exp_avg_sq"):
        saving, model = Checkpoint(location / poison), Model()

        def poisoned(*_, model=model, poison=poison):
            weight = model.net[0].weight
            state = model.trainer.optimizers[0].state[weight] | {"weight": weight.data}
            state[poison][0] = torch.inf

        model.on_validation_end = poisoned
        options = {"max_epochs": 1, "num_sanity_val_steps": 0}
        trainer_with(saving, *[Hook()] * hooked, **options).fit(model)
        assert stillframe.snapshots(location / poison)[-1].status == "diverged"


def test_the_fence_comes_after_the_backward_pass_and_before_the_update():
    model, seen = Model(), []
    weight = model.net[0].weight
    before = weight.detach().clone()
    undo = objects.before_optimizer_steps(
        lambda: seen.append((weight.grad is not None, torch.equal(weight, before)))
    )
    try:
        trainer_with(max_steps=1, accumulate_grad_batches=1).fit(model)
    finally:
        undo()
    assert seen == [(True, True)]
    assert not torch.equal(weight, before)


def test_what_cannot_work_is_refused_with_the_remedy(location, monkeypatch):
    def refused(text, kind=stillframe.UsageError):
        return pytest.raises(kind, match=text)

    class Gathering(strategies.DDPStrategy):
        def optimizer_state(self, optimizer):
            return {}

    with refused("argument 'save_top_k'. It takes .*keep", TypeError):
        Checkpoint(location, save_top_k=1)
    with refused('Give "min" or "max"'):
        Checkpoint(location, mode="least")
    with refused("has no snapshot", stillframe.NotFoundError):
        trainer_with(Checkpoint(location)).validate(Model(), ckpt_path="last")
    stillframe.save({"x": 1}, finished := location.with_name("finished"), 1)
    for call in ("fit", "validate"):
        with refused("finished', which is a run and not a file. Give it to Checkpoint"):
            getattr(trainer_with(Checkpoint(location)), call)(Model(), ckpt_path=finished)
    with refused("Make each a StatefulDataLoader"):
        fit(Checkpoint(location), **on(lambda: [shuffled(), shuffled(StatefulDataLoader)]))
    trainer = trainer_with()
    for kind in (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, Gathering):
        trainer._accelerator_connector.strategy = kind.__new__(kind)  # DeepSpeed may be absent.
        with refused(f"{kind.__name__} .* in place.* ModelParallelStrategy"):
            Checkpoint(location).setup(trainer, Model(), "fit")
    with refused("Have it take the batch"):
        (model := Model()).training_step = lambda dataloader_iter: None
        trainer_with(Checkpoint(location)).fit(model)
    with refused("monitor is 'vall', which has not been logged.* val"):
        fit(Checkpoint(location, monitor="vall"))
    stillframe.save({"model": ROWS}, "other")
    with refused("not saved by Lightning", stillframe.MismatchError):
        fit(Checkpoint("other"))
    monkeypatch.delattr(type(trainer.fit_loop), "_load_combined_loader_states")
    with refused("no Trainer.fit_loop._load_combined_loader_states.* Upgrade stillframe"):
        fit(Checkpoint(location))


def test_a_fast_dev_run_and_the_tuner_leave_the_run_alone(location):
    trainer_with(Checkpoint(location), fast_dev_run=True).fit(Model())
    assert not location.exists()
    fit(Checkpoint(location, every=9), max_epochs=1)
    finder = callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    with pytest.raises(stillframe.UsageError, match=r"LearningRateFinder .* undo a resume"):
        fit(Checkpoint(location), finder)

    trainer, model = trainer_with(Checkpoint(location, every=1, fresh=True), max_epochs=1), Model()
    L.pytorch.tuner.Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    assert steps_in(location) == [3]
    trainer.fit(model)
    assert steps_in(location) == [3, 1, 2, 3]


# ---- Processes that are killed ----


class Forked(LightningEnvironment):
    creates_processes_externally = True


def several(kind, ranks):
    def strategy():
        if kind == "ddp":
            return strategies.DDPStrategy()
        return strategies.ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)

    options = {"devices": ranks, "strategy": strategy, "plugins": lambda: [Forked()]}
    return options | {"model": Model if kind == "ddp" else Sharded, "accumulate_grad_batches": 1}


@pytest.fixture
def whole_bits(monkeypatch):
    def whole(tensor):
        return bits(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    monkeypatch.setattr("finetuning.bits", whole)


@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 2), ("fsdp", 2), *[("ddp", 3)] * LONG])
def test_ranks_that_are_killed_end_on_the_same_bits(location, whole_bits, kind, ranks):
    options = several(kind, ranks)
    saving = partial(Checkpoint, location, every=1, monitor="val")
    kill = At(5, partial(die_once_durable, location, 5))
    ending, events = forked(partial(fit, **options), ranks)
    assert forked(lambda: fit(saving(), kill, **options), ranks) == KILLED
    found, later = forked(lambda: fit(saving(), seed=1, **options), ranks)
    assert (found, later[0][0], later) == (ending, 5, events[-len(later) :])

    alone = Model()
    trainer_with(saving()).validate(alone, ckpt_path="last", verbose=False)
    assert alone.drift == stillframe.load(location)["state_dict"]["drift"] > 0


@pytest.mark.parametrize("hooked", [False, True])
def test_a_zero_redundancy_optimizer_resumes_on_the_same_ranks_and_on_others(location, hooked):
    class Partitioned(Model):
        def configure_optimizers(self):
            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.05)
            return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.9)]

    class Hook(L.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["mine"] = len(checkpoint["optimizer_states"])

    def job(*given, ranks=2, **options):
        return fit(
            *given, *[Hook()] * hooked, **several("ddp", ranks) | {"model": Partitioned} | options
        )

    def resumed():
        job(Checkpoint(location), max_steps=4)
        assert job(Checkpoint(location), seed=1)[0] == job()[0]

    def on_three():
        class Compare(L.Callback):
            def on_train_start(self, trainer, module):
                (zero,) = trainer.optimizers
                zero.consolidate_state_dict()
                if trainer.is_global_zero:
                    found.update(copy_of(zero.state_dict()["state"]))

        found = {}
        job(Checkpoint(location), Compare(), ranks=3, max_epochs=4)
        return found

    assert forked(resumed, 2) is None
    if not hooked:
        expected = stillframe.load(location)["optimizer_states"][0]["state"]
        assert len(expected) == 6
        assert_same(forked(on_three, 3), dict(sorted(expected.items())))


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_to_one_rank_saves_on_all_and_exits(location, ranks):
    def terminate():
        if os.environ.get("RANK", "1") == "1":
            signal.raise_signal(signal.SIGTERM)

    options = several("ddp", ranks) if ranks > 1 else {}
    saving = partial(Checkpoint, location, every=99)
    assert forked(lambda: fit(saving(), At(3, terminate), **options), ranks) == 143
    assert steps_in(location) == [3 + ranks]
    resumed = forked(lambda: fit(saving(), seed=1, **options), ranks)
    assert resumed[0] == forked(partial(fit, **options), ranks)[0]


class FineTuning(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.events = gpt2(LONG), []

    def train_dataloader(self):
        return DataLoader(samples(10, LONG), 2, shuffle=True)

    def training_step(self, batch):
        self.events.append(self.global_step)
        return self.net(**batch).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4)
        scheduler = lr_scheduler.LinearLR(optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_gpt2_that_is_killed_ends_on_the_same_bits(location):
    """Pretrained distilgpt2 in a long run."""

    def job(*given):
        return forked(partial(fit, *given, model=FineTuning, max_epochs=2, gradient_clip_val=1))

    saving = partial(Checkpoint, every=2, keep=1)
    ending, _ = job()
    assert job(saving(location / "whole"))[0] == ending
    kill = At(5, partial(die_once_durable, location / "killed", 4))
    assert job(saving(location / "killed"), kill) == KILLED
    assert job(saving(location / "killed")) == (ending, [4, 4, 5])


def test_the_pages_examples_run_and_resume():
    def run_page():
        names = {"__name__": "page"}
        for example in pages.examples("lightning"):
            exec(example, names)
        return digest(names["model"]), names["trainer"].ckpt_path

    first, second = forked(run_page), forked(run_page)
    assert first == second
    assert len({row.attempt for row in stillframe.snapshots("checkpoints/run1")}) == 1


def test_the_example_runs_and_resumes(tmp_path):
    for _ in range(2):
        forked_example(example_command(tmp_path, "with_lightning.py", "run"))
    rows = stillframe.snapshots(tmp_path / "run")
    assert (rows[-1].step, rows[-1].attempt) == (18, 1)


@pytest.mark.skipif(not LONG, reason="it imports Lightning again; set STILLFRAME_TEST_LONG=1")
def test_the_package_named_pytorch_lightning_works_alike():
    code = pages.examples("lightning")[0].replace("lightning as L", "pytorch_lightning as L")
    run_python(code)
    assert "Restored all states" in run_python(code).stderr
