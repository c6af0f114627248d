"""The digests start before the walk, and must never read memory that has left the process."""

import pytest
import torch

import stillframe
from stillframe._arrays.torch.tensors import released_bytes


def test_the_allocator_counts_what_it_gives_back():
    torch.empty(2**28, device="cuda")
    before = released_bytes({0})
    assert before is not None
    assert released_bytes({0}) == before
    torch.cuda.empty_cache()
    assert released_bytes({0})[0] >= before[0] + 2**30


@pytest.mark.parametrize("gives_back", [False, True])
def test_a_storage_that_moves_between_two_snapshots_is_read_in_its_new_place(location, gives_back):
    model = torch.nn.Linear(8192, 8192, device="cuda")
    optim = torch.optim.SGD(model.parameters())
    with stillframe.Checkpointer(location, {"model": model, "optim": optim}, every=1) as ckpt:
        for n in (1, 2, 3):
            ckpt.step(n)
            optim.step()
        model.weight.untyped_storage().resize_(2 * model.weight.nbytes)
        model.weight.data.fill_(7)
        if gives_back:
            torch.cuda.empty_cache()
        ckpt.step(4)
    assert ckpt.stats()["dropped"] == 0
    assert stillframe.load(location, step=4)["model"]["weight"].eq(7).all()
