"""Lightning scripts whose hooks, loaders or further fit() calls change the run as it goes."""

import contextlib
from functools import partial

import lightning as L
import pytest
import torch
from helpers import assert_same, copy_of
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.tuner import Tuner
from stacks import ROWS, Crash, Script, adam, start
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, random_split

from stillframe.lightning import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(L.LightningModule):
    def __init__(self, lr=0.01, scale=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def training_step(self, batch):
        return (self.head(self.body(batch)) * self.hparams.scale - batch).square().mean()

    def train_dataloader(self):
        return DataLoader(ROWS[:6], 2, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.hparams.lr)


class Splitting(Model):
    def train_dataloader(self):
        return DataLoader(random_split(ROWS, [6, 6])[0], 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(random_split(ROWS, [2, 10])[0], 2)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.head.bias += batch.sum() / 100


class Growing(Model):
    def train_dataloader(self):
        return DataLoader(ROWS[: 6 + 2 * self.current_epoch], 2, shuffle=True)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which makes the loader early
        return super().configure_optimizers()


class Annealing(Model):
    def on_train_epoch_end(self):
        self.hparams.scale /= 2


class Early(Model):
    def setup(self, stage):
        self.rows = random_split(ROWS, [6, 6])[0]
        assert self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return DataLoader(self.rows, 2, shuffle=True)


class Initialising(Model):
    def on_fit_start(self):
        self.head.bias.data.zero_()


def fit_once(trainer, model):
    trainer.fit(model)


def fit_twice(trainer, model):
    model.body.requires_grad_(False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    model.body = nn.Sequential(model.body.requires_grad_(True), nn.Linear(4, 4))
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model)


def tune_and_fit(trainer, model):
    Tuner(trainer).lr_find(model, num_training=30, early_stop_threshold=None)
    trainer.fit(model)


def job(location, kind, script, crash_at=None, callbacks=(), **options):
    class Crashing(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == crash_at:
                raise Crash

    torch.manual_seed(0)
    model = kind()
    trainer = L.Trainer(
        max_epochs=4,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=location.parent,
        callbacks=[*callbacks, Crashing(), Checkpoint(location, every=1)],
        **options,
    )
    with contextlib.suppress(Crash):
        script(trainer, model)
    return copy_of(model), dict(model.hparams), trainer.global_step


SCRIPTS = {
    "a split at random": (Splitting, fit_once, 0),
    "a split that is made again": (Splitting, fit_once, 2),
    "data that grows": (Growing, fit_once, 1),
    "data that grows now and then": (Growing, fit_once, 2),
    "a hyperparameter that moves": (Annealing, fit_once, 0),
    "weights that a hook sets": (Initialising, fit_once, 0),
    "two fits, with loaders that setup() makes": (Early, fit_twice, 0),
    "a search for the lr": (Model, tune_and_fit, 0),
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_an_unchanged_script_resumes_exactly(tmp_path, caplog, case):
    kind, script, reloads = SCRIPTS[case]
    run = partial(job, kind=kind, script=script, reload_dataloaders_every_n_epochs=reloads)
    expected = run(tmp_path / "whole")
    for step in (2, 3, 4, 6, 7, 10):
        assert run(tmp_path / "run", crash_at=step)[2] == step
    assert_same(run(tmp_path / "run"), expected)
    assert_same(run(tmp_path / "run"), expected)
    assert "has changed" not in caplog.text


def test_a_script_with_other_limits_goes_on_from_the_newest_snapshot(location):
    def fit_for(*limits):
        def script(trainer, model):
            for trainer.fit_loop.max_epochs in limits:
                trainer.fit(model)

        return job(location, Model, script)

    fit_for(1, 3)
    weights, _, step = fit_for(4)
    assert step == 12
    assert_same(fit_for(2)[0], weights)


def test_early_stopping_takes_the_scripts_new_patience(location):
    class Stuck(Model):
        def on_train_epoch_end(self):
            self.log("loss", 1.0)

    job(location, Stuck, fit_once, 4, [EarlyStopping("loss", patience=1)])
    assert job(location, Stuck, fit_once, None, [EarlyStopping("loss", patience=2)])[2] == 9


class Unfreezing(L.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.net.body, module.net.norm], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.net.body, module.net.norm], optimizer)


CALLBACKS = {
    "finetuning": Unfreezing,
    "pruning": lambda: L.pytorch.callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "averaging": lambda: L.pytorch.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_lightnings_callbacks_that_change_the_model_resume_exactly(tmp_path, name):
    def fit(where, crash_after=None, seed=0):
        def built(model):
            model.norm = nn.LayerNorm(4) if name == "averaging" else model.norm
            torch.manual_seed(seed)
            model.body.reset_parameters()

        def head(model):
            return torch.optim.AdamW(model.head.parameters())

        optimizer = head if name == "finetuning" else adam
        script = Script(optimizer, partial(schedules.StepLR, step_size=9), built)
        start("lightning", tmp_path / where, script, crash_after, callbacks=[CALLBACKS[name]()])
        return script

    expected = fit("whole").outcome()
    fit("run", 3)
    assert_same(fit("run", seed=1).outcome(), expected)
