import weakref

import pytest
import torch
from rows import walk
from torch import nn

from stillframe._core.capture import Capture

TRAINED = 2


def trained(state, capture=None, **options):
    return {row.name for row in walk(state, capture, **options).rows if row.flags & TRAINED}


@pytest.mark.parametrize("layers", [1, 4])
def test_parameters_and_optimizer_state_are_marked_as_trained(layers):
    model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))
    optim = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
    model(torch.randn(3, 2)).sum().backward()
    optim.step()
    loose = {
        "plain": torch.ones(2),
        "turned": nn.Parameter(torch.ones(2, 3).t()),
        "gaps": nn.Parameter(torch.ones(8)[::2]),
    }
    weights = {f"model/{name}" for name, _ in model.named_parameters()}
    keys = ("step", "exp_avg", "exp_avg_sq")
    moments = {f"optim/state/{index}/{key}" for index in range(2 * layers) for key in keys}
    state = {"model": model, "optim": optim, **loose}
    assert trained(state) == weights | moments | {"turned"}
    assert trained({"model": model}) == weights
    assert trained(state, trained=False, stable_parameters=True) == set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.cfloat])
def test_parameters_that_start_non_finite_are_excused(dtype):
    def holding(value, size=3):
        values = torch.zeros(size)
        values[-1] = value
        return nn.Parameter(values.to(dtype))

    values = [1, -torch.inf, torch.inf, torch.nan, 2, 3]
    model = nn.ParameterList([*map(holding, values), holding(torch.inf, 2**20 + 1)])
    state, capture = {"model": model, "bare": [holding(torch.nan), holding(0)]}, Capture()
    assert len(trained(state, capture)) == 9
    capture.excuse_non_finite(state)
    model[0].data = holding(torch.nan).data
    assert trained(state, capture) == {"model/0", "model/4", "model/5", "bare/1"}
    excused = weakref.ref(state["bare"].pop(0))
    assert excused() is None


def test_excusing_passes_over_what_has_no_values_and_calls_no_state_dict():
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2, device="meta"), nn.Linear(2, 2))
    model[2].weight.untyped_storage().resize_(0)
    model.empty = nn.Parameter(torch.ones(0))
    model.register_state_dict_pre_hook(lambda *_: pytest.fail("state_dict() was called"))
    Capture().excuse_non_finite({"model": model})
