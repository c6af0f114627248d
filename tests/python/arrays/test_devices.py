"""A rank that moves to another GPU, with stand-ins. gpu/test_moving.py has a real one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import stillframe
from stillframe._arrays.torch import backend
from stillframe._core import random_state, reader, resharding


class Gpus:
    def __init__(self, patch, count, current):
        self.states = [torch.zeros(16, dtype=torch.uint8) for _ in range(count)]
        generators = [SimpleNamespace(get_state=state.clone) for state in self.states]
        for name, value in {
            "default_generators": generators,
            "is_initialized": lambda: True,
            "init": lambda: None,
            "device_count": lambda: count,
            "current_device": lambda: current,
            "set_rng_state": lambda state, device: self.states[device].copy_(state),
        }.items():
            patch.setattr(torch.cuda, name, value)

    def drawn(self):
        return {device: int(state[8]) for device, state in enumerate(self.states) if state[8]}


@pytest.mark.parametrize(
    ("saved", "now"),
    [
        # Of each job: how many GPUs it sees, its current one, and that of its weight, if any.
        ((4, 1, None), (8, 5, None)),
        ((8, 5, 5), (4, 1, 1)),
        ((8, 5, None), (1, 0, None)),
        ((4, 0, 1), (8, 0, 5)),  # It never calls set_device().
        ((4, 2, 2), (4, 0, 2)),  # It does so only after restore().
    ],
)
def test_random_state_and_new_tensors_follow_the_rank(location, monkeypatch, saved, now):
    old, new = (current if weight is None else weight for _, current, weight in (saved, now))
    Gpus(monkeypatch, *saved[:2]).states[old][8] = 7
    with stillframe.Checkpointer(location, {"w": torch.ones(1), "made": [torch.ones(2)]}) as ckpt:
        ckpt.save(1)

    gpus, placed = Gpus(monkeypatch, *now[:2]), []
    stored, allocate = reader._stored, backend.allocate
    monkeypatch.setattr(reader, "_stored", lambda *given: replace(stored(*given), device=old))
    monkeypatch.setattr(resharding, "memory_of", lambda _: now[2] and SimpleNamespace(device=new))
    monkeypatch.setattr(backend, "allocate", lambda n, gpu: placed.append(gpu) or allocate(n, -1))
    monkeypatch.setattr(reader.Reading, "read", lambda _: None)
    with stillframe.Checkpointer(location, {"w": torch.ones(1), "made": []}) as ckpt:
        ckpt.restore()
    assert gpus.drawn() == {new: 7} and placed == [new]


def test_a_snapshot_that_names_no_current_gpu_keeps_its_ordinals(monkeypatch):
    Gpus(monkeypatch, 4, 1).states[1][8] = 7
    state = random_state.state()
    del state["torch"]["device"]
    gpus = Gpus(monkeypatch, 8, 5)
    random_state.set_state(state)
    assert gpus.drawn() == {1: 7}
