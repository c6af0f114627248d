"""A small job with a model, optimizer, schedule, loader and mid-run changes drawn from a seed."""

import contextlib
import random
from functools import partial

import numpy as np
import torch
import torchmetrics
from helpers import copy_of
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler as schedules
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe

STEPS, WIDTH, SAMPLES = 10, 4, 12

LAYERS = [
    partial(nn.Linear, WIDTH, WIDTH),
    partial(nn.LazyLinear, WIDTH),
    partial(nn.BatchNorm1d, WIDTH),
    partial(nn.LayerNorm, WIDTH),
    partial(nn.Dropout, 0.3),
    nn.PReLU,
]
OPTIMIZERS = [
    optim.AdamW,
    optim.NAdam,
    optim.Adadelta,
    optim.Adafactor,
    optim.ASGD,
    partial(optim.Adam, amsgrad=True),
    partial(optim.Adam, foreach=True),
    partial(optim.SGD, momentum=0.9),
    partial(optim.RMSprop, momentum=0.5, centered=True),
]
SCHEDULERS = [
    partial(schedules.StepLR, step_size=3, gamma=0.5),
    partial(schedules.MultiStepLR, milestones=[2, 5]),
    partial(schedules.CosineAnnealingLR, T_max=STEPS),
    partial(schedules.CosineAnnealingWarmRestarts, T_0=3),
    partial(schedules.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    partial(schedules.ReduceLROnPlateau, patience=1),
    lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [3]),
    lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.StepLR(o, 2)]),
]
ORDERS = [
    dict,
    lambda: {"shuffle": True},
    lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(32))},
    lambda: {"sampler": data.RandomSampler(range(SAMPLES))},
    lambda: {"sampler": data.SubsetRandomSampler(range(2, SAMPLES))},
    lambda: {"sampler": data.WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES)},
]


class Crash(Exception):
    pass


class Noisy:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.randn(WIDTH) + index / SAMPLES + random.random() * np.random.rand()


def seed_all(seed):
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)


# ---- What training may do before a step. Each takes the job and one of its layers. ----


def freeze(job, layer):
    layer.requires_grad_(False)


def unfreeze(job, layer):
    layer.requires_grad_(True)


def switch_mode(job, layer):
    layer.train(not layer.training)


def halve_lr(job, layer):
    job.optim.param_groups[0]["lr"] /= 2


def add_the_first_layer(job, layer):
    known = {id(p) for group in job.optim.param_groups for p in group["params"]}
    added = [p for p in job.model[0].parameters() if id(p) not in known]
    if job.sched:  # A scheduler takes no further group.
        job.optim.param_groups[0]["params"] += added
    elif added:
        job.optim.add_param_group({"params": added})


def prune_a_quarter(job, layer):
    prune.random_unstructured(job.model[-1], "weight", 0.25)


def prune_for_good(job, layer):
    if prune.is_pruned(job.model[-1]):
        prune.remove(job.model[-1], "weight")


CHANGES = [freeze, unfreeze, switch_mode, halve_lr, add_the_first_layer]
CHANGES += [prune_a_quarter, prune_for_good]


class Plan:
    def __init__(self, seed, device="cpu"):
        rng, self.device = random.Random(seed), device
        self.layers = [LAYERS[0], *rng.choices(LAYERS, k=rng.randint(1, 3)), LAYERS[0]]
        self.optimizer = rng.choice(OPTIMIZERS)
        self.scheduler = rng.choice(SCHEDULERS) if rng.random() < 0.7 else None
        self.first_trained = rng.randint(0, 1)
        self.order = rng.choice(ORDERS)
        self.loader = {
            "batch_size": rng.randint(2, 5),
            "drop_last": True,
            "pin_memory": device != "cpu",
        }
        if rng.random() < 0.06:
            self.loader |= {"num_workers": 2, "persistent_workers": rng.random() < 0.5}
        self.changes = {
            step: (rng.choice(CHANGES), rng.randrange(len(self.layers) - 1))
            for step in rng.sample(range(2, STEPS + 1), rng.randint(0, 6))
        }
        self.every = rng.randint(1, 3)
        self.stops = sorted(rng.choices(range(self.every, STEPS), k=rng.randint(1, 3)))
        self.edit = rng.choice([{"lr": 0.03}, {"weight_decay": 0.2}, {"frozen": True}])


class Job:
    def __init__(self, plan, seed, lr=0.01, weight_decay=0.1, frozen=False):
        seed_all(seed)
        self.plan = plan
        self.model = nn.Sequential(*(layer() for layer in plan.layers)).to(plan.device)
        self.model[0].requires_grad_(not frozen)
        trained = self.model[plan.first_trained :].parameters()
        self.optim = plan.optimizer(trained, lr=lr, weight_decay=weight_decay)
        self.sched = plan.scheduler and plan.scheduler(self.optim)
        self.loader = StatefulDataLoader(Noisy(), **plan.loader, **plan.order())
        self.metric = torchmetrics.MeanMetric().to(plan.device)
        self.state = {name: getattr(self, name) for name in ("model", "optim", "sched", "metric")}
        self.state["data"] = self.loader

    def steps(self, step=0, first_epoch=0):
        """Yields each finished step and its epoch."""
        try:
            for epoch in range(first_epoch, STEPS):
                for batch in self.loader:
                    self.train(step := step + 1, batch.to(self.plan.device))
                    yield step, epoch
                    if step == STEPS:
                        return
        finally:
            getattr(self.loader._iterator, "_shutdown_workers", lambda: None)()

    def train(self, step, batch):
        if step in self.plan.changes:
            change, layer = self.plan.changes[step]
            change(self, self.model[layer])
        loss = (self.model(batch) - batch).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optim.step()
        self.model.zero_grad()
        self.metric.update(loss.detach())
        if self.sched:
            self.sched.step(*[loss.item()] * isinstance(self.sched, schedules.ReduceLROnPlateau))

    def run(self, location, stop=None):
        """One process's life. Returns the step that it resumed."""
        checkpointer = stillframe.Checkpointer(location, self.state, every=self.plan.every)
        with contextlib.suppress(Crash), checkpointer as ckpt:
            done = ckpt.restore()
            for step, epoch in self.steps(done, ckpt.extra.get("epoch", 0)):
                if stop and step > stop:
                    raise Crash
                ckpt.step(step, {"epoch": epoch})
        return done

    def outcome(self):
        parameters = dict(self.model.named_parameters())
        return {
            "model": dict(sorted(copy_of(self.model).items())),
            "trained": {name: p.requires_grad for name, p in parameters.items()},
            "modes": [layer.training for layer in self.model],
            "state": [sorted(self.optim.state.get(p, {}).items()) for p in parameters.values()],
            "options": [options(group) for group in self.optim.param_groups],
            "metric": self.metric.compute(),
            "random": (torch.rand(1), random.random(), np.random.rand()),
        }


def options(group):
    """PyTorch's own loading gives every optimizer this default, even one that has no use for it."""
    group = {"differentiable": False} | group
    return {key: group[key] for key in sorted(group) if key != "params"}


def undisturbed(plan):
    job = Job(plan, 0)
    assert len(list(job.steps())) == STEPS
    return job.outcome()


def stop_at_each(location, plan):
    for seed, stop in enumerate(plan.stops):
        Job(plan, seed).run(location, stop)
