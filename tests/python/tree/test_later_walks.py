"""A walk reuses what it can of the one before. That must never show."""

import random
import weakref

import numpy as np
import pytest
import torch
from rows import walk
from torch import nn

from stillframe._arrays.torch import layout_guard, objects
from stillframe._core import random_state
from stillframe._core.capture import Capture
from stillframe._tree.encode import Encoder


class Versioned(nn.Linear):
    _version = 7


class Changing:
    """A model and its optimizer. Each change_* method returns how to undo it, if it must be."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3))
        self.model = nn.Sequential(*blocks)
        self.model[2][0].weight = self.model[0][0].weight
        self.optim = torch.optim.Adam(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        self.optim.step()
        self.state = {"model": self.model, "optim": self.optim}

    def pick(self, things):
        return self.random.choice(list(things))

    def name(self):
        return f"n{self.random.randrange(3)}"

    def module(self):
        return self.pick(self.model.modules())

    def tensor(self):
        moments = [value for state in self.optim.state.values() for value in state.values()]
        return self.pick(filter(torch.is_tensor, [*self.model.parameters(), *moments]))

    def parameter_slot(self):
        return self.pick((m, name) for m in self.model.modules() for name in m._parameters)

    def change_data(self):
        tensor = self.tensor()
        tensor.data = tensor.data.clone()

    def change_shape_in_place(self):
        tensor = self.tensor()
        tensor.data = tensor.data.reshape(self.pick([(-1,), (1, -1), (-1, 1)]))

    def change_size(self):
        tensor = self.tensor()
        tensor.data = tensor.data.resize_(self.pick([0, 2, 4]), 2)

    def change_strides(self):
        tensor = self.tensor()
        tensor.data = tensor.data.t()

    def change_dtype(self):
        tensor = self.tensor()
        tensor.data = tensor.data.to(self.pick([torch.float16, torch.bfloat16, torch.float32]))

    def change_dtype_in_place(self):
        tensor = self.tensor()
        if tensor.element_size() == 2:
            tensor.data = tensor.data.view(self.pick([torch.float16, torch.bfloat16]))

    def change_to_an_unusual_tensor(self):
        state = self.pick(self.optim.state.values())
        key = self.pick(state)
        usual = state[key]
        others = [usual.clone().requires_grad_(), usual.to(torch.cfloat), 3, nn.Parameter(usual)]
        state[key] = self.pick([*others, torch.ones(8)[::2], torch.ones(2).to_sparse()])
        return lambda: state.update({key: usual})

    def change_parameter(self):
        module, name = self.parameter_slot()
        tied = self.pick(self.model.parameters())
        setattr(module, name, self.pick([nn.Parameter(torch.ones(4)), tied, None]))

    def change_parameter_name(self):
        module, name = self.parameter_slot()
        module._parameters[name + "x"] = module._parameters.pop(name)

    def change_buffer(self):
        value = self.pick([torch.ones(4), None])
        self.module().register_buffer("b" + self.name(), value, self.pick([True, False]))

    def change_child(self):
        child = self.pick([nn.Linear(4, 4), Versioned(4, 4), nn.ReLU(), None])
        self.module().add_module(self.name(), child)

    def change_child_name(self):
        parent = self.pick(module for module in self.model.modules() if module._modules)
        name = list(parent._modules)[-1]
        parent._modules[name + "x"] = parent._modules.pop(name)

    def change_nesting(self):
        parent = self.pick(module for module in self.model.modules() if module._modules)
        if len(parent._modules) > 1 and (before := list(parent._modules.values())[-2]) is not None:
            before.add_module(*parent._modules.popitem())

    def change_version(self):
        module = self.module()
        module._version = 5
        return lambda: vars(module).pop("_version", None)

    def change_module_hook(self):
        def add(module, state, prefix, metadata):
            state[prefix + "added"] = kept

        def swap(module, prefix, keep_vars):
            module.register_buffer("late", kept)

        kept, module = torch.ones(1), self.module()
        if self.pick([True, False]):
            return module.register_state_dict_post_hook(add).remove
        return module.register_state_dict_pre_hook(swap).remove

    def change_how_it_saves(self):
        owner = self.pick([self.module(), self.optim])
        owner.state_dict = lambda **options: {}
        return lambda: vars(owner).pop("state_dict", None)

    def change_optimizer_hook(self):
        return self.optim.register_state_dict_post_hook(lambda _, state: state | {"x": 1}).remove

    def change_rate(self):
        self.pick(self.optim.param_groups)["lr"] = self.pick([0.1, 0.2, 1, 1.0, torch.ones(())])

    def change_groups(self):
        self.optim.add_param_group({"params": [nn.Parameter(torch.ones(4))]})

    def change_order_in_a_group(self):
        self.random.shuffle(self.pick(self.optim.param_groups)["params"])

    def change_who_has_state(self):
        parameter = self.pick(self.pick(self.optim.param_groups)["params"])
        if self.optim.state.pop(parameter, None) is None or len(self.optim.state) < 4:
            keys = ("step", "exp_avg", "exp_avg_sq")
            self.optim.state[parameter] = {key: torch.ones(4) for key in keys}

    def change_state_keys(self):
        for state in self.optim.state.values():
            first = next(iter(state))
            state[first] = state.pop(first)

    def change_path(self):
        self.state = {name + "x": value for name, value in self.state.items()}

    def change_order_of_the_state(self):
        self.state = dict(reversed(self.state.items()))


CHANGES = [change for name, change in vars(Changing).items() if name.startswith("change_")]


def comparable(found):
    """Copies that the walk made of tensors with gaps have addresses of their own."""
    for row in found.rows:
        row.data = None if row.strides and not row.flags else row.data
    return found.rows, repr(found.document)


@pytest.mark.parametrize("guards", ["PyTorch's", "missing"])
@pytest.mark.parametrize("seed", range(8))
def test_a_later_walk_equals_a_first_one_through_state_dict(seed, guards, monkeypatch):
    if guards == "missing":
        monkeypatch.setattr(layout_guard, "_TensorGuards", None)
    job, capture, undo = Changing(seed), Capture(), None
    walk(job.state, capture)
    for change in job.random.sample(CHANGES * 2, 2 * len(CHANGES)):
        if undo:
            undo()
            walk(job.state, capture)
        undo = change(job)
        later = comparable(walk(job.state, capture))
        with monkeypatch.context() as slow:
            slow.setattr(objects, "outline", lambda module: None)
            slow.setattr(objects, "_optimizer_state", lambda _, optim: optim.state_dict())
            assert later == comparable(walk(job.state)), change.__name__


def test_a_later_walk_has_the_random_state_of_its_time():
    capture = Capture()
    for draw in (random.random, np.random.rand, lambda: torch.rand(1), lambda: None):
        draw()
        later = capture.describe(Encoder(), {}, random_state.state(), None)
        assert later.values == Capture().describe(Encoder(), {}, random_state.state(), None).values


def test_a_walk_keeps_nothing_of_the_state():
    job, capture = Changing(0), Capture()
    for _ in range(2):
        tensors = walk(job.state, capture).encoder.arrays
    assert not any(map(weakref.getweakrefcount, tensors))
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors, job.model[:]
    job.optim.state.clear()
    job.optim.param_groups.clear()
    assert [storage() for storage in storages] == [None] * len(storages)
