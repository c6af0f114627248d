"""A clean end stores the last finished step, as step() would have, or says why not."""

import contextlib
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import Job, assert_same, copy_of, run_python, steps_in
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe
from ranks import RankJob, on_ranks
from stillframe import Checkpointer
from stillframe._arrays.torch import team


def train(ckpt, job, steps=3):
    for step in range(ckpt.restore() + 1, steps + 1):
        job.train()
        ckpt.step(step)


def evaluate(job):
    job.model.eval()
    with torch.no_grad():
        job.model(torch.randn(4, job.width))


class Counter:
    def __init__(self, seconds=0):
        self.seen, self.calls, self.seconds = [], 0, seconds

    def state_dict(self):
        self.calls += 1
        if self.seconds:
            time.sleep(self.seconds)
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = list(state["seen"])


def train_epochs(location, stop, **options):
    """All that a loop does after a step: it fetches ahead, ends the epoch and evaluates."""
    job, counter, generator = Job(), Counter(), np.random.default_rng(0)
    random.seed(0)
    loader = StatefulDataLoader(torch.arange(12.0), 4, shuffle=True)
    sched = torch.optim.lr_scheduler.ExponentialLR(job.optim, 0.5)
    state = job.state | {"data": loader, "sched": sched, "own": [counter, generator]}
    with Checkpointer(location, state, **options) as ckpt:
        step = ckpt.restore()
        for epoch in range(ckpt.extra.get("epoch", 0), 9):
            ckpt.extra["epoch"] = epoch
            for batch in loader:
                counter.seen.append([*batch.tolist(), random.random(), generator.random()])
                if step == stop:
                    return job
                step += 1
                job.train()
                ckpt.step(step)
            sched.step()
            evaluate(job)
            job.model.train()


@pytest.mark.parametrize("stop", range(1, 8))
def test_the_end_stores_what_the_last_step_would_have(tmp_path, stop):
    job = train_epochs(tmp_path / "ended", stop, every=1000)
    train_epochs(tmp_path / "stepped", stop, every=1)
    assert [(row.step, row.reason) for row in stillframe.snapshots(tmp_path / "ended")] == [
        (stop, "end")
    ]
    assert_same(stillframe.load(tmp_path / "ended"), stillframe.load(tmp_path / "stepped"))
    assert job.optim.param_groups[0]["lr"] == 0.01 / 2 ** (stop // 3)

    for name in ("ended", "straight"):
        train_epochs(tmp_path / name, 10, every=1000)
    resumed, straight = (stillframe.load(tmp_path / name) for name in ("ended", "straight"))
    for key in ("model", "optim", "own"):
        assert_same(resumed[key], straight[key])


def swap_and_back(job, through_data):
    with torch.no_grad():
        for parameter in job.model.parameters():
            target = parameter.data if through_data else parameter
            own = target.clone()
            target.zero_()
            target.copy_(own)


HARMLESS = {
    "an evaluation": evaluate,
    "a backward pass": Job.backward,
    "a batch of NaNs": lambda job: job.model(torch.full((4, job.width), torch.nan)),
    "freezing": lambda job: job.model.requires_grad_(False),
    "an average swapped in and out": lambda job: swap_and_back(job, False),
    "the same through .data": lambda job: swap_and_back(job, True),
}


@pytest.mark.parametrize("width", [16, 200])
@pytest.mark.parametrize("afterwards", HARMLESS)
def test_what_leaves_the_weights_as_they_were_costs_nothing(location, afterwards, width, caplog):
    job = Job(width=width)
    with Checkpointer(location, job.state, every=1000) as ckpt:
        train(ckpt, job)
        expected = copy_of(job.state)
        HARMLESS[afterwards](job)
        live = copy_of(job.state)
    assert_same(stillframe.load(location, 3), expected)
    assert_same(copy_of(job.state), live)
    assert not caplog.records


MOVES = {
    "a further step": (Job.train, "model"),
    "one item": (lambda job: job.model[0].weight.detach()[7, 3:4].zero_(), "model"),
    "through .data": (lambda job: job.model[3].weight.data.mul_(2), "model"),
    "another dtype": (lambda job: job.model.half(), "model"),
    "other weights": (
        lambda job: job.model.load_state_dict(Job(1, 200).model.state_dict()),
        "model",
    ),
    "a new head": (lambda job: job.model.__setitem__(3, torch.nn.Linear(200, 200)), "model"),
    "a reset optimizer": (lambda job: job.optim.state.clear(), "optim"),
    "an array": (lambda job: job.state["array"].__iadd__(1), "array"),
    "a new entry": (lambda job: job.state.update(more=np.ones(2)), "more"),
}


@pytest.mark.parametrize("move", MOVES)
def test_weights_that_have_moved_are_not_stored_and_the_user_is_told(location, move, caplog):
    job = Job(width=200)
    job.state["array"] = np.zeros(2**18)
    with Checkpointer(location, job.state, every=2) as ckpt:
        train(ckpt, job)
        MOVES[move][0](job)
    assert steps_in(location) == [2]
    assert "the work after step 2, up to step 3, is not stored" in caplog.text
    assert f"{MOVES[move][1]} has changed since" in caplog.text


@pytest.mark.parametrize("seconds", [0, 0.02])
def test_weights_inside_an_object_are_watched_too(location, seconds):
    class Wrapper(Counter):
        def state_dict(self):
            return super().state_dict() | copy_of(job.state)

    job, wrapper = Job(), Wrapper(seconds)
    wrapper.model = job.model
    with Checkpointer(location, {"all": wrapper}, every=4) as ckpt:
        train(ckpt, job, 6)
        job.train()
    assert steps_in(location) == [4]


def test_what_is_slow_to_note_is_left_alone_and_stored_as_save_would(location):
    job, slow = Job(), Counter(0.1)
    with Checkpointer(location, job.state | {"slow": slow}, every=1000) as ckpt:
        train(ckpt, job, 30)
        assert slow.calls <= 4
        slow.seen.append("later")
    assert stillframe.load(location, 30)["slow"] == {"seen": ["later"]}


def test_noting_a_step_keeps_no_weights_alive(location):
    state = {"w": torch.zeros(10**5)}
    with Checkpointer(location, state, every=1000) as ckpt:
        ckpt.step(1), ckpt.step(2)
        storage = torch.multiprocessing.reductions.StorageWeakRef(state["w"].untyped_storage())
        state["w"] = torch.ones(10**5)
        assert storage.expired()
        ckpt.step(3)
    assert stillframe.load(location, 3)["w"].all()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("named", [{"tag": "best"}, {"step": 4}])
def test_loading_an_earlier_snapshot_after_the_loop_keeps_the_last_step(location, named, ranks):
    def main(rank):
        job = RankJob("ddp")
        with Checkpointer(location, job.state, every=4, keep=1) as ckpt:
            ckpt.save(0, tag="best")
            for step in range(1, 7):
                job.train()
                ckpt.step(step)
            assert ckpt.restore(**named) == named.get("step", 0)
        with Checkpointer(location, job.state) as ckpt:
            assert ckpt.restore() == 6

    on_ranks(ranks, main)


SCRIPT = """
import multiprocessing, sys
import numpy as np, stillframe
def train():
    state = {"x": np.zeros(9)}
    ckpt = stillframe.Checkpointer(sys.argv[1], state, every=1000)
    for step in range(ckpt.restore() + 1, 6):
        state["x"] += 1
        ckpt.step(step)
    return ckpt
"""


@pytest.mark.parametrize(
    ("code", "status", "stored"),
    [
        ("train()", 0, True),
        ("train().close()", 0, True),
        ("train(); train()", 0, True),
        ("with train(): sys.exit(0)", 0, True),
        ("multiprocessing.get_context('fork').Process(target=train).start()", 0, True),
        ("try: 1 / 0\nexcept Exception: train().close()", 0, True),
        ("train(); sys.ps1, sys.last_value = '>>> ', NameError()", 0, True),
        ("train(); 1 / 0", 1, False),
        ("with train(): 1 / 0", 1, False),
        ("with train(): sys.exit(3)", 3, False),
        ("ckpt = train()\ntry: 1 / 0\nfinally: ckpt.close()", 1, False),
    ],
)
def test_only_a_clean_end_stores(location, code, status, stored):
    said = run_python(SCRIPT + code, location, status=status).stderr
    assert steps_in(location) == [5] * stored
    assert ("up to step 5, is not stored" in said) != stored


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_that_end_together_store_their_last_step(location, kind):
    def main(rank):
        job = RankJob(kind)
        with Checkpointer(location, job.state, every=1000) as ckpt:
            train(ckpt, job)
            wholes = job.wholes()
            evaluate(job)
            time.sleep(0.3 * rank)
        resumed = RankJob(kind, seed=9)
        with Checkpointer(location, resumed.state) as ckpt:
            assert ckpt.restore() == 3
        assert_same(resumed.wholes(), wholes)

    on_ranks(2, main)


@pytest.mark.parametrize("other", ["goes on", "raises", "has moved"])
def test_nobody_stores_or_waits_on_if_a_rank_does_not_end_alike(
    location, other, monkeypatch, caplog
):
    monkeypatch.setattr(team, "_ENDING_SECONDS", 10**6 if other == "has moved" else 0.3)

    def main(rank):
        job = RankJob("ddp")
        with contextlib.suppress(KeyError), Checkpointer(location, job.state, every=2) as ckpt:
            train(ckpt, job)
            if rank == 1 and other == "goes on":
                dist.barrier()
            elif rank == 1 and other == "raises":
                raise KeyError
            elif rank == 1:
                job.model[0].weight.data += 1
        if rank == 0 and other == "goes on":
            dist.barrier()
        return caplog.text

    assert "up to step 3, is not stored" in on_ranks(2, main)[0]
    assert steps_in(location) == [2]


def test_a_state_that_takes_a_collective_to_read_is_not_read_at_each_step(location):
    class Gathering(Counter):
        def state_dict(self):
            dist.barrier()
            return super().state_dict()

    def main(rank):
        job, position = RankJob("ddp"), Gathering(0.02 * rank)
        with Checkpointer(location, job.state | {"data": position}, every=1000) as ckpt:
            train(ckpt, job, 9)
        return position.calls

    assert on_ranks(2, main) == [3, 3]
    assert steps_in(location) == [9]


def test_a_scaler_is_stored_as_it_was_at_the_last_step(location):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with Checkpointer(location, {"scaler": scaler}, every=100) as ckpt:
        ckpt.step(1)
        expected = scaler.state_dict()
        scaler.update(4.0)
    assert stillframe.load(location)["scaler"] == expected
    assert scaler.get_scale() == 4.0
