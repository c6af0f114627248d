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


def test_a_scaler_makes_no_step_wait(location):
    model = torch.nn.Linear(8, 8, device=DEVICE)
    optim, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    state = {"model": model, "optim": optim, "scaler": scaler}
    with stillframe.Checkpointer(location, state, every=2) as ckpt:
        for n in range(1, 7):
            with torch.autocast(DEVICE, torch.float16):
                scaler.scale(model(torch.ones(8, device=DEVICE)).sum()).backward()
            scaler.step(optim)
            scaler.update()
            optim.zero_grad()
            ckpt.wait()
            torch.cuda._sleep(500_000_000)
            assert ckpt.step(n) == (n % 2 == 0)
            # The first snapshot may wait for its memory and kernels.
            assert n <= 2 or not torch.cuda.current_stream().query()
        expected = scaler.state_dict()
        scaler.update(3.0)
        ckpt.restore()
    assert scaler.state_dict() == stillframe.load(location)["scaler"] == expected
