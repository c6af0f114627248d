"""The figures that the adapters give to a framework's loggers."""

import torch

import stillframe
from stillframe._adapters.figures import figures


def test_they_begin_with_the_first_step_and_count_the_work_at_risk(location):
    with stillframe.Checkpointer(location, {"w": torch.ones(4)}, every=2) as ckpt:
        ckpt.restore()
        assert figures(ckpt) == {}
        for step in (1, 2, 3):
            ckpt.step(step)
        ckpt.wait()
        found, stats = figures(ckpt), ckpt.stats()
    assert found["stillframe/at_risk_steps"] == 1 and found["stillframe/at_risk_seconds"] > 0
    assert 0 < found["stillframe/goodput"] == stats["goodput"] < 1
    assert 0 < found["stillframe/lost_seconds"] == stats["snapshot_seconds"]
    assert figures(ckpt)["stillframe/at_risk_steps"] == 0
