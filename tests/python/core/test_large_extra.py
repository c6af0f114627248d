"""Large plain values cost a step little, and are stored as they were at that step."""

import copy
from collections import deque
from dataclasses import dataclass

import pytest
import torch
from helpers import assert_same, stillframe_command
from torch.nn import Parameter

import stillframe
from ranks import on_ranks
from stillframe import Checkpointer
from stillframe._core import checkpointer, last_step
from stillframe._core import extra as extra_module


@dataclass
class Log:
    rows: list


def large():
    rows = [{"step": n, "loss": n / 2} for n in range(2000)]
    return {"epoch": 0, "rows": rows, "by_step": dict(enumerate(rows)), "log": Log(rows.copy())}


def test_later_steps_encode_only_a_sample(location, monkeypatch):
    extra, sizes, render = large(), [], extra_module.Rendered
    with Checkpointer(location, {}, every=100) as ckpt:
        ckpt.step(1, extra)
        monkeypatch.setattr(extra_module, "Rendered", lambda t: sizes.append(len(repr(t))))
        for n in (2, 3):
            extra["rows"].append({"step": n})
            ckpt.step(n, extra.copy())
        monkeypatch.setattr(extra_module, "Rendered", render)
    assert len(sizes) == 2 and max(sizes) < 2000
    assert stillframe.snapshots(location)[-1].extra == extra


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new": print}, "extra/new: it is a builtins"),
        ({"rows": [*range(2000), {"loss": print}]}, "extra/rows/2000/loss"),
        ({"by_step": dict.fromkeys(range(2000)) | {-1: print}}, "extra/by_step/-1"),
        ({"log": Log([*range(2000), print])}, "extra/log/rows/2000"),
        ({"rows": [*range(10_000), print, *range(10_000)]}, "extra/rows/10000"),
    ],
)
def test_a_bad_addition_is_refused_at_its_step(location, change, message):
    with Checkpointer(location, {}, every=100) as ckpt:
        ckpt.step(1, extra := large())
        with pytest.raises(stillframe.UsageError, match=message):
            ckpt.step(2, extra | change)
        assert ckpt.extra is extra


def test_a_bad_item_in_the_middle_is_refused_at_the_first_step_or_the_next_snapshot(location):
    bad = large()
    bad["rows"][1000] = print
    with Checkpointer(location, {}, every=2) as ckpt:
        for n in (1, 2):
            with pytest.raises(stillframe.UsageError, match="extra/rows/1000"):
                ckpt.step(n, bad)
            ckpt.step(n, large())


def rest_large_values(monkeypatch):
    note = last_step.LastStep._copy

    def copy_unless_slow(self, name, *others):
        return None if name == last_step._LARGE_EXTRA else note(self, name, *others)

    monkeypatch.setattr(last_step.LastStep, "_copy", copy_unless_slow)


@pytest.mark.parametrize("is_slow", [False, True])
def test_the_end_stores_the_extra_of_the_last_step(location, is_slow, monkeypatch):
    if is_slow:
        rest_large_values(monkeypatch)
    with Checkpointer(location, {}, every=100) as ckpt:
        ckpt.step(1, extra := large())
        extra["rows"].append({"evaluation": 1})
        extra.update(epoch=1, by_step=None, late=True)
    stored = stillframe.snapshots(location)[-1].extra
    assert stored == large() and list(stored) == list(large())


def with_tensors(count):
    losses = [torch.tensor(n / 2) for n in range(count)]
    return {
        "epoch": 0,
        "losses": losses,
        "sum": torch.tensor(3.0),
        "best": Parameter(torch.ones(())),
    }


AFTERWARDS = {
    "appended": lambda extra: extra["losses"].append(torch.tensor(9.0)),
    "added": lambda extra: extra.update(score=torch.tensor(9.0)),
    "replaced": lambda extra: extra.update(best=torch.tensor(9.0)),
    "zeroed": lambda extra: extra["sum"].zero_(),
}


@pytest.mark.parametrize(("count", "is_slow"), [(2, False), (40, False), (40, True)])
@pytest.mark.parametrize("afterwards", AFTERWARDS)
def test_a_tensor_that_changes_in_extra_after_the_last_step_costs_no_work(
    location, afterwards, count, is_slow, monkeypatch, caplog
):
    if is_slow:
        rest_large_values(monkeypatch)
    with Checkpointer(location, {"w": torch.ones(3)}, every=100) as ckpt:
        ckpt.step(1, extra := with_tensors(count))
        AFTERWARDS[afterwards](extra)
        extra["epoch"] = 1
    (stored,) = stillframe.snapshots(location)
    assert stored.extra == with_tensors(count) and not caplog.records


def history(rank=0):
    return {"best": torch.tensor(0.5), "rank": rank, "text": ["x" * 2**10] * 4000}


def test_an_extra_that_outgrows_the_commit_between_snapshots_loses_nothing(location):
    extra = history()
    with Checkpointer(location, {"w": torch.ones(3)}, every=100) as ckpt:
        for step in range(1, 5):
            ckpt.step(step, extra)
            expected = copy.deepcopy(extra)
            extra["text"] += ["y" * 2**10] * 100
    stillframe_command("verify", location)
    stillframe_command("diff", location, location)
    stillframe_command("export", location, location.with_name("w.safetensors"))
    assert [(row.step, row.extra) for row in stillframe.snapshots(location)] == [(4, None)]
    with Checkpointer(location, {"w": torch.zeros(3)}) as ckpt:
        assert ckpt.restore() == 4
        assert_same(ckpt.extra, expected)


def test_all_ranks_get_rank_0s_extra_however_large(location):
    def extra_of(rank):
        return history(rank) | {"more": "z" * 2**20}

    def main(rank):
        with Checkpointer(location, {"w": torch.ones(3)}) as ckpt:
            if not ckpt.restore():
                ckpt.save(1, extra_of(rank))
            return ckpt.extra

    on_ranks(2, main)
    assert_same(on_ranks(3, main), [extra_of(0)] * 3)


@pytest.mark.parametrize("rank", [b"0", b"1", b"-1", b'"0"'])
def test_a_commit_that_names_a_missing_extra_counts_as_damaged(location, rank, monkeypatch):
    with Checkpointer(location, {}) as ckpt:
        ckpt.save(1, {"epoch": 1})
        marker = b'{"$in_manifest":%s}' % rank
        monkeypatch.setattr(checkpointer, "place_extra", lambda *_: (marker, {}))
        ckpt.save(2)
    with Checkpointer(location, {}) as ckpt:
        assert (ckpt.restore(), ckpt.extra) == (1, {"epoch": 1})


def rest_all(monkeypatch):
    monkeypatch.setattr(last_step.LastStep, "_copy", lambda *_: None)


def nested():
    floats = [n / 2 for n in range(5000)]
    return {
        "position": 7,
        "seen": {1, 2},
        "by_name": {"loss": floats.copy(), "short": [1, 2]},
        "in_a_list": [floats.copy()],
        "by_step": dict(enumerate(floats)),
        "queue": deque(floats),
        "fixed": tuple(floats),
        "log": Log([{"step": n} for n in range(200)]),
    }


def grow(values):
    for long in (values["by_name"]["loss"], values["in_a_list"][0], values["queue"]):
        long.append(-1.0)
    values["log"].rows.append({"step": -1})
    values["by_step"][-1] = values["position"] = 0
    values["by_name"]["short"].clear()
    values["seen"].clear()


def stored_after(change, location, place, make=nested):
    """What a clean end stores of values that change after the last step."""
    values = make()
    state, extra = ({"all": values}, None) if place == "all" else ({}, {"all": values})
    with Checkpointer(location, state, every=100) as ckpt:
        ckpt.step(1, extra)
        change(values)
    return (stillframe.snapshots(location)[0].extra if extra else stillframe.load(location))["all"]


@pytest.mark.parametrize("place", ["all", "extra"])
def test_what_is_too_slow_to_copy_is_stored_without_what_came_after_the_step(
    location, place, monkeypatch, caplog
):
    rest_all(monkeypatch)
    assert stored_after(grow, location, place) == nested() and not caplog.records


def test_so_is_a_long_list_of_tensors(location, monkeypatch, caplog):
    def make():
        return {"losses": list(torch.arange(200.0))}

    rest_all(monkeypatch)
    stored = stored_after(lambda all: all["losses"].append(torch.ones(())), location, "all", make)
    assert_same(stored, make())
    assert not caplog.records


def test_so_is_a_long_list_of_schedulers(location, monkeypatch, caplog):
    def build():
        model = torch.nn.Linear(2, 2)
        optim = torch.optim.SGD(model.parameters(), lr=0.1)
        schedulers = [torch.optim.lr_scheduler.StepLR(optim, 10) for _ in range(70)]
        return {"model": model, "optim": optim, "schedulers": schedulers}

    rest_all(monkeypatch)
    with Checkpointer(location, saved := build(), every=100) as ckpt:
        ckpt.step(1)
    with Checkpointer(location, state := build()) as ckpt:
        assert ckpt.restore() == 1
    assert_same(state["model"].weight, saved["model"].weight)
    assert not caplog.records


REWRITES = {
    "cleared": lambda values: values["by_name"]["loss"].clear(),
    "shifted": lambda values: values["queue"].rotate(-1),
    "recounted": lambda values: values["by_step"].update({0: -1.0}),
}


@pytest.mark.parametrize("place", ["all", "extra"])
@pytest.mark.parametrize("change", REWRITES)
def test_a_long_container_that_did_more_than_grow_is_stored_with_a_warning(
    location, place, change, monkeypatch, caplog
):
    rest_all(monkeypatch)
    REWRITES[change](expected := nested())
    assert stored_after(REWRITES[change], location, place) == expected
    assert f"step 1 is stored with later values in {place}" in caplog.text
