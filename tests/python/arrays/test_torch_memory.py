"""What PyTorch says of a tensor's memory and stream, where it cannot be taken at its word."""

from types import SimpleNamespace

import pytest
import torch
from helpers import steps_in

import stillframe
from stillframe._arrays.torch.tensors import streams


@pytest.mark.parametrize("others", [0, 8], ids=["alone", "in bulk"])
@pytest.mark.parametrize("part", [slice(None), slice(10, None), slice(10, None, 2)], ids=str)
def test_a_view_of_freed_memory_is_refused_by_name(location, others, part):
    flat = torch.ones(1000)
    tensors = {f"other{n}": torch.ones(4) for n in range(others)} | {"view": flat[part]}
    with stillframe.Checkpointer(location, {"t": tensors}) as ckpt:
        ckpt.save(1)
        flat.untyped_storage().resize_(0)
        with pytest.raises(stillframe.UsageError, match="t/view: its memory has been freed"):
            ckpt.save(2)
    with pytest.raises(stillframe.MismatchError, match="t/view has had its memory freed"):
        stillframe.Checkpointer(location, {"t": tensors}).restore()
    assert steps_in(location) == [1]


@pytest.mark.parametrize("has_raw", [True, False])
def test_the_per_thread_stream_is_not_passed_to_another_thread(monkeypatch, has_raw):
    current = {0: 2, 2: 0x7F00}
    raw = current.get if has_raw else None
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw, raising=False)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=current[device])
    )
    assert streams({0, 2}) == [0, 0, 0x7F00]
