"""A rank that was saved on a GPU which this machine lacks."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_same

import stillframe
from stillframe._arrays.torch import backend
from stillframe._core import reader

ELSEWHERE = 40


@pytest.mark.parametrize("weights_on", ["cuda", "cpu"])
def test_random_state_and_new_tensors_follow_the_rank(location, monkeypatch, weights_on):
    made, plain, stored = torch.randn(9, device="cuda"), backend.plain_random_state, reader._stored

    def from_elsewhere(raw):
        return plain((raw[0], [torch.zeros_like(raw[1][0])] * ELSEWHERE + raw[1][:1], ELSEWHERE))

    def stored_elsewhere(*given):
        found = stored(*given)
        return replace(found, device=ELSEWHERE) if found.device == 0 else found

    state = {"w": torch.ones(3, device=weights_on), "made": [made]}
    with monkeypatch.context() as patch, stillframe.Checkpointer(location, state) as ckpt:
        patch.setattr(backend, "plain_random_state", from_elsewhere)
        ckpt.save(1)
    expected = torch.randn(9, device="cuda")

    monkeypatch.setattr(reader, "_stored", stored_elsewhere)
    state["made"] = []
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.restore()
    assert state["made"][0].device == made.device
    assert_same([state["made"][0], torch.randn(9, device="cuda")], [made, expected])
