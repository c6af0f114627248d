"""A step that takes no snapshot does not go through a large `extra`."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import Parameter

import stillframe
from stillframe import Checkpointer
from stillframe._core import extra as extra_module
from stillframe._core import last_step


@dataclass
class Log:
    rows: list


def large():
    rows = [{"step": n, "loss": n / 2} for n in range(2000)]
    return {"epoch": 0, "rows": rows, "by_step": dict(enumerate(rows)), "log": Log(rows.copy())}


def test_later_steps_encode_only_a_sample(location, monkeypatch):
    extra, sizes, to_json = large(), [], extra_module.to_json
    with Checkpointer(location, {}, every=100) as ckpt:
        ckpt.step(1, extra)
        monkeypatch.setattr(extra_module, "to_json", lambda t: sizes.append(len(repr(t))) or "")
        for n in (2, 3):
            extra["rows"].append({"step": n})
            ckpt.step(n, extra.copy())
        monkeypatch.setattr(extra_module, "to_json", to_json)
    assert len(sizes) == 2 and max(sizes) < 2000
    assert stillframe.snapshots(location)[-1].extra == extra


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new": print}, "extra/new: it is a builtins"),
        ({"rows": [*range(2000), {"loss": print}]}, "extra/rows/2000/loss"),
        ({"by_step": dict.fromkeys(range(2000)) | {-1: print}}, "extra/by_step/-1"),
        ({"log": Log([*range(2000), print])}, "extra/log/rows/2000"),
        ({"rows": [0.123456789] * 400_000}, "4 MiB"),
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
