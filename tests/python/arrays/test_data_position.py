"""Resumed at any position, a run sees the batches and random numbers of one that never saved."""

import copy
import os
import pickle
import random
import re
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import steps_in
from settings import LONG, ROOT
from torch.utils import data
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

import stillframe

EPOCHS = 3
ITEMS = range(7)
LOADERS = []


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


class Augmented:
    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, index):
        return index + sum(draws())


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(random.getrandbits(32))

    def __call__(self, values):
        return np.array(values) + self.rng.random()


class Transformed(Augmented):
    def __init__(self):
        self.transforms = [Jitter()]

    def __getitem__(self, index):
        return self.transforms[0](index)


def example(text):
    """From docs/guides/data.md, so that the advice there is what is tested."""
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/data.md").read_text(), re.DOTALL
    )
    return next(block for block in blocks if text in block)


def documented(name):
    scope = {"torch": torch}
    exec(example(f"class {name}"), scope)
    return scope[name]


def share():
    """Of two workers, one is through long before the other."""
    worker = data.get_worker_info()
    return list(ITEMS if not worker else range(11) if worker.id else range(20, 22))


class Shuffling(IterableDataset):
    def __iter__(self):
        items = share()
        random.shuffle(items)
        return (items[at] + np.random.rand() for at in torch.randperm(len(items)))


class Rewinding(IterableDataset):
    position = 0

    def order(self):
        return share()

    def sample(self, item):
        return item + np.random.rand()

    def __iter__(self):
        items = self.order()
        while self.position < len(items):
            self.position += 1
            yield self.sample(items[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Reshuffling(Rewinding):
    """Its position is one in an order that it draws each time that it starts."""

    def order(self):
        return random.sample(share(), len(share()))


class Buckets:
    """It shuffles as it goes, from global generators and from one of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(random.getrandbits(32))

    def __iter__(self):
        for start in self.rng.permutation([0, 4, 8]).tolist():
            items = random.sample(range(start, start + 4), 4)
            yield from (items[:2], items[2:])


class Counting(data.SequentialSampler):
    """A sampler of the user's own, with a state."""

    taken = 0

    def __iter__(self):
        while self.taken < len(ITEMS):
            self.taken += 1
            yield self.taken - 1
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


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
    "augmented": lambda: {"dataset": Augmented(), "shuffle": True},
    "wrapped": lambda: {
        "dataset": data.Subset(data.ConcatDataset([Transformed(), Transformed()]), range(4, 11)),
        "collate_fn": Jitter(),
    },
    "PyTorch's random": lambda: {"sampler": data.RandomSampler(ITEMS), "dataset": Augmented()},
    "PyTorch's with a generator": lambda: {
        "sampler": data.RandomSampler(ITEMS, True, 70, torch.default_generator),
        "batch_size": 24,
    },
    "subset": lambda: {"sampler": data.SubsetRandomSampler([1, 3, 5]), "batch_size": None},
    "in a batch sampler": lambda: {
        "batch_sampler": data.BatchSampler(WeightedRandomSampler([1.0] * 7, 7), 3, False),
        "batch_size": 1,
    },
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1, "dataset": range(12)},
    "own state": lambda: {"sampler": Counting(ITEMS)},
    "shuffling stream": lambda: {"dataset": Shuffling()},
    "rewinding stream": lambda: {"dataset": Rewinding()},
    "unbatched rewinding stream": lambda: {"dataset": Rewinding(), "batch_size": None},
    "reshuffling stream": lambda: {"dataset": Reshuffling()},
    "rare snapshots": lambda: {
        "shuffle": True,
        "snapshot_every_n_steps": 2,
        "dataset": Augmented(),
    },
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
    LOADERS.append(options.pop("kind", StatefulDataLoader)(**options))
    return LOADERS[-1]


@pytest.fixture(autouse=True)
def end_workers():
    """Left to the garbage collector, each would take five seconds to end."""
    yield
    while LOADERS:
        getattr(LOADERS.pop()._iterator, "_shutdown_workers", lambda: None)()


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
    CASES += [(kind, "workers") for kind in ("wrapped", "rewinding stream", "reshuffling stream")]
    CASES += [(kind, "persistent") for kind in ("PyTorch's random", "stream", "shuffling stream")]


@pytest.mark.parametrize(("kind", "workers"), CASES)
def test_a_run_resumes_exactly_at_every_position(location, kind, workers):
    def make(seed):
        return make_loader(seed, kind, **WORKERS[workers])

    expected = list(train(make(0)))
    assert save_everywhere(location, make(0)) == expected
    steps = range(len(expected))
    if not LONG:
        steps = steps[4:11:2] if WORKERS[workers] else steps[:12]
    for step in steps:
        found = seen(resume(location, make(1 + step), step))
        assert found == seen(expected[step + 1 :]), f"resumed at {step}: {expected[step]}"


@pytest.mark.parametrize("kind", ["stateful distributed", "buckets", "shuffling stream"])
def test_a_run_that_saves_as_soon_as_it_has_resumed_keeps_its_position(tmp_path, kind):
    expected = save_everywhere(tmp_path / "first", make_loader(0, kind))
    for step in range(len(expected) - 1 if LONG else 8):
        loader = make_loader(1, kind)
        points = resume(tmp_path / "first", loader, step)
        with stillframe.Checkpointer(tmp_path / str(step), {"loader": loader}, keep=None) as ckpt:
            for again in range(2):  # before the iterator is made, and before its first batch
                ckpt.save(again, {"epoch": next(points)[0]})
        for again in range(2):
            found = resume(tmp_path / str(step), make_loader(2, kind), again)
            assert seen(found) == seen(expected[step + 1 :]), (step, again)


def test_a_snapshot_without_the_draws_resumes_a_sampler_that_the_loop_seeds(tmp_path):
    expected = save_everywhere(tmp_path / "run", make_loader(0, "weighted"))
    loader = make_loader(1, "weighted")
    points = resume(tmp_path / "run", loader, 2)
    del loader.next_iter_state["stillframe_pass"]
    assert seen(points) == seen(expected[3:])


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


@pytest.mark.parametrize("kind", ["PyTorch's random", "rewinding stream", "shuffling stream"])
@pytest.mark.parametrize("workers", WORKERS if LONG else ["no workers"])
def test_a_run_that_is_resumed_at_every_step_stays_exact(location, kind, workers):
    expected = seen(train(make_loader(0, kind, **WORKERS[workers])))
    found = []
    while len(found) < len(expected):
        loader = make_loader(len(found), kind, **WORKERS[workers])
        with stillframe.Checkpointer(location, {"loader": loader}) as ckpt:
            step = ckpt.restore()
            points = train(loader, ckpt.extra.get("epoch", 0))
            epoch, what = next(point for point in points if point[1])
            found.append(what)
            ckpt.save(step + 1, {"epoch": epoch})
    assert found == expected


@pytest.mark.skipif(not LONG, reason="spawning takes seconds; set STILLFRAME_TEST_LONG=1")
def test_spawned_workers_go_on_with_their_random_numbers(location):
    def make(seed):
        return make_loader(seed, "augmented", num_workers=1, multiprocessing_context="spawn")

    expected = save_everywhere(location, make(0))
    assert seen(resume(location, make(1), 2)) == seen(expected[3:])


class Stop(Exception):
    pass


@pytest.mark.parametrize("steps", [True, False])
@pytest.mark.parametrize("workers", ["no workers", "persistent"])
def test_a_save_after_break_begins_the_next_epoch_if_it_names_that(tmp_path, workers, steps):
    def job(name, seed, stop=None):
        loader, found = make_loader(seed, "PyTorch's random", **WORKERS[workers]), []
        with stillframe.Checkpointer(tmp_path / name, {"loader": loader}) as ckpt:
            step = ckpt.restore()
            for epoch in range(ckpt.extra.get("epoch", 0), EPOCHS):
                for batch in loader:
                    found.append(batch.tolist())
                    step += 1
                    if steps:
                        ckpt.step(step, {"epoch": epoch})
                    if step % 2 == 0 or step == stop:
                        break
                ckpt.save(step, {"epoch": epoch + (step % 2 == 0)})
                if step == stop:
                    break
        return found

    assert job("run", 0, 2) + job("run", 1, 3) + job("run", 2) == job("alone", 0)


@pytest.mark.parametrize("names_the_next_epoch", [True, False])
@pytest.mark.parametrize("kind", ["PyTorch's random", "rewinding stream"])
def test_a_batch_fetched_ahead_comes_back(tmp_path, kind, names_the_next_epoch):
    code = example("ahead =").replace("ahead}", "ahead}, every=1")
    if not names_the_next_epoch:
        code = code.replace("epoch + is_last", "epoch")

    def job(name, seed, stop=None):
        def train_one_step(batch):
            if len(found) == stop:
                raise Stop
            found.append((batch.tolist(), draws()))

        found, loader = [], make_loader(seed, kind)
        scope = {"stillframe": stillframe, "location": tmp_path / name, "model": {}}
        scope |= {"loader": loader, "epochs": 2, "evaluate": draws}
        with pytest.raises(Stop) if stop else nullcontext():
            exec(code, scope | {"train_one_step": train_one_step})
        return found

    restarts = [batch for seed in range(4) for batch in job("run", seed, 1)]
    assert restarts + job("run", 9) == job("alone", 0)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_workers": 2}, "has 2 workers here, and 0 in"),
        ({"shuffle": False}, "shuffle="),
        ({"batch_size": 2}, "has 2 as its batch size here, and 3 in"),
        ({"dataset": range(8)}, "has 8 as its number of samples"),
        (
            {"shuffle": False, "sampler": Weighted([1.0] * 7, 7, generator=torch.Generator())},
            "has Weighted as its sampler",
        ),
    ],
)
def test_a_loader_that_was_built_differently_is_refused(location, options, text):
    save_everywhere(location, make_loader(0))
    with pytest.raises(stillframe.MismatchError, match=f"loader .*{text}.*skip=..loader"):
        resume(location, make_loader(0, **options), 3)


def test_between_epochs_the_data_may_change(location):
    save_everywhere(location, make_loader(0))
    epoch = seen(resume(location, make_loader(0, dataset=range(4), batch_size=2), 5))[:2]
    assert sorted(epoch[0][0] + epoch[1][0]) == [0, 1, 2, 3]


def out_of_order(location, step):
    loader = make_loader(0, num_workers=1, in_order=bool(not step))
    with stillframe.Checkpointer(location, {"data": loader}) as ckpt:
        ckpt.restore()
        ckpt.step(step + 1)


def prefetched(location, step):
    loader = make_loader(0)
    with stillframe.Checkpointer(location, {"data": loader}) as ckpt:
        ckpt.restore()
        thread = threading.Thread(target=lambda: step and next(iter(loader)))
        thread.start()
        thread.join()
        ckpt.step(step + 1)


def begun_early(location, step):
    loader = make_loader(0, "PyTorch's random")
    batches = iter(loader)
    with stillframe.Checkpointer(location, {"data": loader}) as ckpt:
        ckpt.restore()
        next(batches if step else iter(loader))
        ckpt.step(step + 1)


class Hiding:
    """A sampler with a state that nothing shows."""

    def __init__(self, how):
        self.how, self.passes, self.indices = how, 0, list(ITEMS)
        rng = random.Random(0)
        self.hidden = lambda: rng

    def __len__(self):
        return len(ITEMS)

    def __iter__(self):
        if self.how == "shuffles in place":
            random.shuffle(self.indices)
            yield from self.indices
        else:
            is_counted = self.how == "counts its passes"
            rng = random.Random(self.passes) if is_counted else self.hidden()
            yield from rng.sample(ITEMS, len(ITEMS))
        self.passes += 1


class Told(Hiding):
    def set_epoch(self, epoch):
        self.passes = epoch


@pytest.mark.parametrize("how", ["shuffles in place", "counts its passes", "hides a generator"])
def test_a_sampler_that_hides_its_state_is_refused_in_a_new_run_alone(location, how):
    def start(sampler):
        loader = StatefulDataLoader(ITEMS, 3, sampler=sampler)
        with stillframe.Checkpointer(location, {"data": loader}) as ckpt:
            ckpt.save(ckpt.restore() + 1)

    with pytest.raises(stillframe.UsageError, match="sampler of data gives another order"):
        start(Hiding(how))
    start(None)
    start(sampler := Hiding(how))
    assert steps_in(location) == [1, 2]
    assert (sampler.indices, sampler.hidden().random()) == ([*ITEMS], random.Random(0).random())


@pytest.mark.parametrize("make", [lambda: Told("counts its passes"), lambda: iter(ITEMS)])
def test_trying_a_sampler_leaves_no_trace(location, make):
    loader, alone = (StatefulDataLoader(ITEMS, None, sampler=make()) for _ in range(2))
    with stillframe.Checkpointer(location, {"data": loader}) as ckpt:
        ckpt.restore()
        assert list(loader) == list(alone) != []


@pytest.mark.parametrize(
    ("job", "text"),
    [(out_of_order, "in_order=False"), (prefetched, "another thread"), (begun_early, "is older")],
)
def test_what_cannot_be_exact_is_refused_in_a_new_run_alone(location, caplog, job, text):
    with pytest.raises(stillframe.UsageError, match=text):
        job(location, 1)
    assert steps_in(location) == []
    job(location, 0)
    job(location, 1)
    assert steps_in(location)[-1] == 2
    assert (text in caplog.text) == (job is not begun_early)


def test_an_iterator_that_is_older_than_the_checkpointer_goes_on_from_the_snapshot(location):
    expected = save_everywhere(location, make_loader(0, "PyTorch's random"))
    batches = iter(loader := make_loader(1, "PyTorch's random"))
    resume(location, loader, 2)
    assert next(batches).tolist() == expected[3][1][0]


def test_a_look_at_a_batch_does_not_hide_persistent_workers(location):
    def make(seed):
        loader = make_loader(seed, "augmented", **WORKERS["persistent"])
        next(iter(loader))
        return loader

    expected = save_everywhere(location, make(0))
    assert seen(resume(location, make(1), 9)) == seen(expected[10:])


def test_a_loader_in_an_object_that_passes_on_its_state_keeps_its_order(location):
    class Module:
        def __init__(self, seed):
            self.loader = make_loader(seed, "PyTorch's random")
            self.state_dict, self.load_state_dict = (
                self.loader.state_dict,
                self.loader.load_state_dict,
            )

    with stillframe.Checkpointer(location, {"data": (first := Module(0))}) as ckpt:
        next(batches := iter(first.loader))
        ckpt.save(1)
        expected = [batch.tolist() for batch in batches]
    with stillframe.Checkpointer(location, {"data": (second := Module(1))}) as ckpt:
        ckpt.restore()
        assert [batch.tolist() for batch in second.loader] == expected


def test_the_loop_may_put_another_loader_in_the_state(location):
    state = {"loader": StatefulDataLoader(ITEMS, 3)}
    with stillframe.Checkpointer(location, state) as ckpt:
        state["loader"] = StatefulDataLoader(ITEMS, 3)
        next(batches := iter(state["loader"]))
        ckpt.step(1, {"epoch": 0})
    assert seen(resume(location, StatefulDataLoader(ITEMS, 3)))[0][0] == next(batches).tolist()


def test_a_followed_loader_can_be_copied_and_ends_its_workers(location):
    loader = StatefulDataLoader(ITEMS, 3, num_workers=1)
    stillframe.Checkpointer(location, {"data": loader}).close()
    assert len(list(pickle.loads(pickle.dumps(copy.copy(loader))))) == 3
    (worker,) = iter(loader)._workers
    del loader
    assert not worker.is_alive()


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
