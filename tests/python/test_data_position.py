"""Resumed at any position, a run sees the batches and random numbers of one that never saved."""

import os
import random
import re
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest
import stillframe
import torch
from helpers import LONG, ROOT
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

EPOCHS = 3
ITEMS = range(7)


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


class Augmented:
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return index + sum(draws())


def documented(name):
    """A class from docs/data.md, so that the advice there is what is tested."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)
    scope = {"torch": torch, "random": random, "np": np}
    exec(next(block for block in blocks if f"class {name}" in block), scope)
    return scope[name]


class Stream(IterableDataset):
    """It has state that set_epoch() changes, and a position in its iterator."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]

    def __iter__(self):
        return documented("Reader")([10 * self.epoch + item for item in ITEMS])


class Nested(StatefulDataLoader):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Weighted(WeightedRandomSampler):
    def set_epoch(self, epoch):
        self.generator.manual_seed(epoch)


def generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


KINDS = {
    "shuffled": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "own generator": lambda: {"shuffle": True, "generator": generator()},
    "replacement": lambda: {"sampler": RandomSampler(ITEMS, True, 40), "batch_size": 16},
    "distributed": lambda: {"sampler": DistributedSampler(range(14), 2, 1), "dataset": range(14)},
    "stateful distributed": lambda: {"sampler": StatefulDistributedSampler(ITEMS, 1, 0)},
    "unbatched": lambda: {
        "sampler": StatefulDistributedSampler(range(3), 1, 0),
        "batch_size": None,
    },
    "weighted": lambda: {"sampler": Weighted([1.0] * 7, 7, generator=generator())},
    "stream": lambda: {"dataset": Stream()},
    "augmented": lambda: {"dataset": documented("WithRandomState")(Augmented()), "shuffle": True},
    "rare snapshots": lambda: {"shuffle": True, "snapshot_every_n_steps": 2},
    "subclass": lambda: {"shuffle": True, "kind": Nested},
}
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def make_loader(seed, kind="shuffled", **options):
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    options = {"dataset": ITEMS, "batch_size": 3} | KINDS[kind]() | options
    return options.pop("kind", StatefulDataLoader)(**options)


def train(loader, first_epoch=0):
    """Yields the epoch to resume in, and what was seen, wherever a loop might save."""
    for epoch in range(first_epoch, EPOCHS):
        for part in (loader.sampler, loader.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        yield epoch, None
        iterator = iter(loader)
        yield epoch, None
        for batch in iterator:
            yield epoch, (torch.as_tensor(batch).tolist(), draws())
        yield epoch + 1, ("end", draws())


def seen(points):
    return [what for _, what in points if what]


def save_everywhere(location, loader):
    points = []
    with stillframe.Checkpointer(location, {"loader": loader}, keep=None) as ckpt:
        assert ckpt.restore() == 0
        for step, point in enumerate(train(loader)):
            ckpt.save(step, {"epoch": point[0]})
            points.append(point)
    return points


def resume(location, loader, step=None):
    with stillframe.Checkpointer(location, {"loader": loader}) as ckpt:
        ckpt.restore(step)
    return train(loader, ckpt.extra["epoch"])


# Starting workers is slow. The long run has every kind with them, at every position.
CASES = [(kind, workers) for kind in KINDS for workers in WORKERS if LONG or not WORKERS[workers]]
if not LONG:
    CASES += [("own generator", "workers"), ("augmented", "persistent"), ("stream", "persistent")]


@pytest.mark.parametrize(("kind", "workers"), CASES)
def test_a_run_resumes_exactly_at_every_position(location, kind, workers):
    def make(seed):
        return make_loader(seed, kind, **WORKERS[workers])

    expected = list(train(make(0)))
    assert save_everywhere(location, make(0)) == expected
    steps = range(len(expected))
    if WORKERS[workers] and not LONG:
        steps = random.Random(kind + workers).sample(steps, 5)
    for step in steps:
        found = seen(resume(location, make(1 + step), step))
        assert found == seen(expected[step + 1 :]), f"resumed at {step}: {expected[step]}"


@pytest.mark.parametrize("kind", ["shuffled", "stateful distributed"])
def test_a_run_that_saves_as_soon_as_it_has_resumed_keeps_its_position(tmp_path, kind):
    expected = save_everywhere(tmp_path / "first", make_loader(0, kind))
    for step in range(len(expected) - 1):
        loader = make_loader(1, kind)
        points = resume(tmp_path / "first", loader, step)
        with stillframe.Checkpointer(tmp_path / str(step), {"loader": loader}, keep=None) as ckpt:
            for again in range(2):  # before the iterator is made, and before its first batch
                ckpt.save(again, {"epoch": next(points)[0]})
        for again in range(2):
            found = resume(tmp_path / str(step), make_loader(2, kind), again)
            assert seen(found) == seen(expected[step + 1 :]), (step, again)


def test_steps_that_take_no_snapshot_change_nothing(location):
    expected = list(train(make_loader(0, "distributed")))
    loader = make_loader(0, "distributed")
    with stillframe.Checkpointer(location, {"loader": loader}, every=1000) as ckpt:
        assert not ckpt.step(1)
        assert list(train(loader)) == expected


def test_restoring_into_a_loader_in_use_rewinds_it(location):
    loader = make_loader(0)
    expected = save_everywhere(location, loader)
    for step in (3, 0, 5):
        resume(location, loader, 8)
        assert seen(resume(location, loader, step)) == seen(expected[step + 1 :])


def test_an_epoch_that_was_cut_short_and_cleared_is_not_continued(location):
    loader = make_loader(0)
    next(iter(loader))
    loader.load_state_dict({})
    with stillframe.Checkpointer(location, {"loader": loader}) as ckpt:
        ckpt.save(1, {"epoch": 1})
    expected = seen(train(loader, 1))
    assert seen(resume(location, make_loader(1))) == expected


def test_workers_without_random_state_keep_the_order_and_are_exact_from_the_next_epoch(location):
    def make():
        return make_loader(0, dataset=Augmented(), num_workers=2)

    expected = seen(save_everywhere(location, make())[4:])
    found = seen(resume(location, make(), 3))
    assert found[0][0] != expected[0][0]
    assert found[1:] == expected[1:]


@pytest.mark.parametrize(
    ("options", "text"),
    [({"num_workers": 2}, "has 2 workers here, and 0 in"), ({"shuffle": False}, "shuffle=")],
)
def test_a_loader_that_was_built_differently_is_refused(location, options, text):
    save_everywhere(location, make_loader(0))
    with pytest.raises(stillframe.MismatchError, match=f"loader .*{text}"):
        resume(location, make_loader(0, **options))


def test_a_sampler_that_forgets_its_order_gets_a_warning(location, caplog):
    stillframe.Checkpointer(location, {"data": make_loader(0, "weighted")})
    assert not caplog.text
    loader = StatefulDataLoader(ITEMS, sampler=torch.utils.data.RandomSampler(ITEMS))
    stillframe.Checkpointer(location, {"data": loader})
    assert "data has PyTorch's RandomSampler, which forgets" in caplog.text


def test_the_epochs_example_ends_on_the_same_bits_after_a_kill(tmp_path, monkeypatch, capsys):
    script = str(ROOT / "examples/epochs.py")

    def command(name):
        return [script, str(tmp_path / name), "--epochs", "3", "--every", "1"]

    def run_here(name):
        monkeypatch.setattr(sys, "argv", command(name))
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *command("killed")], **options) as process:
        next(line for line in process.stdout if line == "step 15\n")  # an epoch has 11
        os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    resumed, alone = run_here("killed"), run_here("alone")
    assert re.fullmatch(r"resumed in epoch [12], after batch \d+", resumed[0])
    assert resumed[1:] == alone[1 - len(resumed) :]
