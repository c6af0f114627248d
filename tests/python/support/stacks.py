"""One small job, as a plain loop and under each adapter, so that one suite can try them all."""

import contextlib
import logging

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from helpers import copy_of
from torch import nn
from torch.distributed.checkpoint import state_dict as named
from torch.utils.data import DataLoader

import stillframe
import stillframe.accelerate
import stillframe.transformers
from stillframe.dcp import Reader, Writer
from stillframe.lightning import Checkpoint

STEPS = 6
ROWS = torch.randn(2 * STEPS, 4, generator=torch.Generator().manual_seed(1))
REFUSALS = (stillframe.MismatchError, dcp.CheckpointException)

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Crash(Exception):
    pass


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **({"lr": 0.01} | options))


def constant(optim):
    return torch.optim.lr_scheduler.LambdaLR(optim, lambda step: 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        loss = (self.head(self.norm(self.body(x))) - x).square().mean()
        if hasattr(self, "metric"):
            self.metric.update(loss.detach())
        return {"loss": loss}


class Script:
    """`built(model)` runs at each start, and `during[n](script)` before step n.

    `during["start"]` and `during["epoch"]` are the hooks of a framework that has them.
    """

    def __init__(self, optimizer=adam, scheduler=None, built=None, during=None, device="cpu"):
        self.device = device
        self._recipe = optimizer, scheduler, built
        self._during = during or {}

    def build(self, crash_after):
        optimizer, scheduler, built = self._recipe
        torch.manual_seed(0)
        self.model = Net()
        if built:
            built(self.model)
        self.optim = optimizer(self.model.to(self.device))
        self.sched = scheduler and scheduler(self.optim)
        self.options, self._crash_after = {}, crash_after
        self.state = {"model": self.model, "optim": self.optim}
        self.state |= {"sched": self.sched} if self.sched else {}

    def do(self, when):
        self._during.get(when, lambda _: None)(self)

    def before(self, step):
        if step - 1 == self._crash_after:
            raise Crash
        self.do(step)
        groups = self.optim.param_groups
        self.options[step] = copy_of([{k: g[k] for k in g if k != "params"} for g in groups])

    def train(self, step, backward=torch.Tensor.backward):
        self.before(step)
        backward(self.model(ROWS[2 * step - 2 : 2 * step].to(self.device))["loss"])
        self.optim.step()
        self.optim.zero_grad()
        if self.sched:
            self.sched.step()

    def outcome(self):
        parameters = dict(self.model.named_parameters())
        metric = getattr(self.model, "metric", None)
        return {
            "model": dict(copy_of(self.model)),
            "trained": {name: p.requires_grad for name, p in parameters.items()},
            "state": {
                name: dict(sorted(copy_of(self.optim.state.get(p, {})).items()))
                for name, p in parameters.items()
            },
            "momentum": getattr(self.model.norm, "momentum", None),
            "lr": [float(group["lr"]) for group in self.optim.param_groups],
            "metric": None if metric is None else metric.compute(),
        }


def plain(location, script, **start):
    with stillframe.Checkpointer(location, script.state, every=1) as ckpt:
        done = (
            ckpt.start_from(start["start_from"], start["start_step"]) if start else ckpt.restore()
        )
        for step in range(done + 1, STEPS + 1):
            script.train(step)
            ckpt.step(step)


def accelerate(location, script, **start):
    accelerator = Accelerator(cpu=script.device == "cpu")
    accelerator.prepare(*script.state.values())
    with stillframe.accelerate.Checkpointer(location, accelerator, every=1) as ckpt:
        ckpt.start_from(start["start_from"], start["start_step"]) if start else ckpt.restore()
        while ckpt.global_step < STEPS:
            script.train(ckpt.global_step + 1, accelerator.backward)
            ckpt.step()


class _Idle:
    """Trainer insists on a scheduler."""

    def step(self):
        pass

    def get_last_lr(self):
        return [0.0]

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def make_trainer(location, script):
    class Before(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            script.do("start")

        def on_epoch_begin(self, *_, **__):
            script.do("epoch")

        def on_step_begin(self, args, state, control, **_):
            script.before(state.global_step + 1)

    args = transformers.TrainingArguments(
        f"{location}-output",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        save_steps=1,
        use_cpu=script.device == "cpu",
        report_to=[],
        disable_tqdm=True,
        logging_strategy="no",
    )
    return transformers.Trainer(
        script.model,
        args,
        train_dataset=[{"x": row} for row in ROWS],
        optimizers=(script.optim, script.sched or _Idle()),
        callbacks=[Before()],
    )


def trainer(location, script, **start):
    made = make_trainer(location, script)
    stillframe.transformers.attach(made, location, **start)
    made.train()


def lightning(location, script, callbacks=(), ckpt_path=None, **options):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = script.model

        def on_train_start(self):
            script.do("start")

        def on_train_batch_start(self, *_):
            script.before(self.global_step + 1)

        def training_step(self, batch):
            return self.net(batch)["loss"]

        def configure_optimizers(self):
            schedulers = [{"scheduler": script.sched, "interval": "step"}] if script.sched else []
            return [script.optim], schedulers

    L.Trainer(
        max_epochs=STEPS // 2,
        accelerator=script.device,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=f"{location}-output",
        callbacks=[*callbacks, Checkpoint(location, every=1, **options)],
    ).fit(Module(), DataLoader(ROWS[:4], 2), ckpt_path=ckpt_path)


class _Wrapper:
    """Shows only the values of what it holds."""

    def __init__(self, script):
        self.parts = script.state

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


class _ByName:
    def __init__(self, script, flat):
        self.parts = script.model, script.optim
        self.options = named.StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optim = named.get_state_dict(*self.parts, options=self.options)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        named.set_state_dict(
            *self.parts,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
            options=self.options,
        )


def wrapped(location, script):
    script.state = {"all": _Wrapper(script)}
    plain(location, script)


def with_dcp(location, script):
    reader = Reader(location)
    if reader.step is not None:
        dcp.load(dict(script.state), storage_reader=reader)
    writer = None
    try:
        for step in range((reader.step or 0) + 1, STEPS + 1):
            script.train(step)
            dcp.save(script.state, storage_writer=(writer := Writer(location, step)))
    finally:
        if writer:
            writer.close()


def dcp_by_name(location, script, flat=False):
    script.state = {"training": _ByName(script, flat)} | (
        {"sched": script.sched} if script.sched else {}
    )
    with_dcp(location, script)


def dcp_flat(location, script):
    dcp_by_name(location, script, flat=True)


STACKS = {
    "plain": plain,
    "trainer": trainer,
    "accelerate": accelerate,
    "lightning": lightning,
    "dcp": with_dcp,
    "dcp by name": dcp_by_name,
    "dcp flat": dcp_flat,
}


def start(stack, location, script, crash_after=None, **options):
    """One process's life. Returns the script, which has its outcome."""
    script.build(crash_after)
    with contextlib.suppress(Crash):
        (STACKS | {"wrapped": wrapped})[stack](location, script, **options)
    return script
