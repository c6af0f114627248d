"""Sparse tensors, and 0-d ones in `extra`, on a GPU."""

import pytest
import torch

import stillframe

DEVICE = "cuda"


def test_a_tensor_in_extra_makes_no_step_wait_and_returns_to_the_gpu(location):
    loss = torch.tensor(0.25, device=DEVICE)
    with stillframe.Checkpointer(location, {}, every=100) as ckpt:
        ckpt.step(1, {"loss": loss})
        torch.cuda._sleep(2_000_000_000)
        ckpt.step(2, {"loss": loss})
        assert not torch.cuda.current_stream().query()
    with stillframe.Checkpointer(location, {}) as ckpt:
        assert ckpt.restore() == 2
        assert ckpt.extra["loss"].device == loss.device and ckpt.extra["loss"] == loss


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_buffer_with_another_count_stays_on_the_gpu(location, layout):
    def build(dense):
        model = torch.nn.Module()
        model.register_buffer("graph", dense.to(DEVICE).to_sparse(layout=layout))
        return model

    stillframe.save({"model": build(torch.ones(3, 3))}, location)
    with stillframe.Checkpointer(location, {"model": (live := build(torch.eye(3)))}) as ckpt:
        ckpt.restore()
    assert torch.equal(live.graph.to_dense(), torch.ones(3, 3, device=DEVICE))
