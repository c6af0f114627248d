"""When the GPU may read the last snapshot's memory, ahead of the walk that finds the state."""

import pytest
import torch

from stillframe._arrays.torch import backend
from stillframe._core import capture as capture_module
from stillframe._core.capture import Capture
from stillframe._tree.encode import Encoder


class Job:
    """Host tensors pass for stable ones on a GPU, whose allocator has given back `released`."""

    def __init__(self, monkeypatch):
        self.state = {name: torch.ones(4) for name in "ab"}
        self.released, self.looks, self.capture = {0: 0}, 0, Capture()
        places = capture_module._places

        def counted(storages):
            self.looks += 1
            return places(storages)

        monkeypatch.setattr(capture_module, "_places", counted)
        monkeypatch.setattr(backend, "released_bytes", lambda devices: self.released)
        monkeypatch.setattr(backend, "streams", lambda devices: [])
        assert [self.snapshot() for _ in range(2)] == [False, True]

    def snapshot(self):
        capture, encoder = self.capture, Encoder()
        is_readable = capture.is_readable()
        capture.forget()
        capture.describe(encoder, self.state, None, None)
        capture._table.stable, capture._table.devices = [True, True], {0}
        capture.hold(encoder, is_readable, True)
        capture.let_go()
        return is_readable


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_no_storage_is_asked_while_the_allocator_gives_nothing_back(job):
    job.looks = 0
    assert job.snapshot()
    assert job.looks == 0


@pytest.mark.parametrize("released", [{0: 512}, None])
def test_a_storage_that_may_be_unmapped_is_not_read(job, released):
    job.released = released
    assert job.snapshot()
    job.state["a"].untyped_storage().resize_(2**20)
    job.released = released and {0: 1024}
    assert [job.snapshot() for _ in range(2)] == [False, True]


def test_the_memory_of_a_storage_that_has_died_is_not_read(job):
    job.state["a"] = torch.ones(4)
    assert [job.snapshot() for _ in range(2)] == [False, True]


def test_the_fence_knows_the_new_place_of_a_storage_that_has_moved(job):
    job.state["a"].untyped_storage().resize_(2**20)
    job.snapshot()
    assert job.capture.is_in_place()
    job.state["a"].untyped_storage().resize_(0)
    assert not job.capture.is_in_place()
