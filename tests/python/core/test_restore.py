"""Restoring into live models, optimizers, loaders and containers."""

import collections
import random
import types

import numpy as np
import pytest
import torch
from helpers import Job, assert_same, copy_of
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe


def move(saved, live, location, **options):
    with stillframe.Checkpointer(location, saved) as ckpt:
        ckpt.save(1)
    with stillframe.Checkpointer(location, live) as ckpt:
        assert ckpt.restore(**options) == 1


def assert_resumes(location, make, before=3, after=3):
    """`make(seed)` builds a job. One restored from another's snapshot must go on as that did."""
    job = make(0).train(before)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        ckpt.save(before)
    expected = copy_of(job.train(after).state)
    resumed = make(1)
    with stillframe.Checkpointer(location, resumed.state) as ckpt:
        assert ckpt.restore() == before
    assert_same(copy_of(resumed.train(after).state), expected)


OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, {"amsgrad": True}),
    "fused": (torch.optim.AdamW, {"fused": True}),
    "tensor lr": (torch.optim.Adam, {"lr": torch.tensor(0.01), "foreach": False}),
    "SGD": (torch.optim.SGD, {"momentum": 0.9}),
    "plain SGD": (torch.optim.SGD, {}),
    **{
        name: (getattr(torch.optim, name), {})
        for name in ("Adafactor", "Adagrad", "ASGD", "NAdam", "RMSprop", "Rprop")
    },
}


@pytest.mark.parametrize("before", [0, 3], ids=["fresh", "stepped"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_resume_without_a_dummy_step(location, name, before):
    optimizer, options = OPTIMIZERS[name]
    assert_resumes(location, lambda seed: Job(seed, optimizer=optimizer, **options), before)


def test_frozen_parameters_have_no_optimizer_state(location):
    def make(seed):
        job = Job(seed)
        job.model[0].requires_grad_(False)
        return job

    assert_resumes(location, make)


def test_optimizer_state_is_not_rounded_to_the_parameters_dtype(location):
    saved, live = Job(), Job(1)
    for job in (saved, live):
        job.model.bfloat16()
    weight = saved.train().model[0].weight
    saved.optim.state[weight]["master"] = master = torch.randn(weight.shape)
    move(saved.state, live.state, location)
    assert_same(live.optim.state[live.model[0].weight]["master"], master)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_quantised_optimizer_state_in_tensor_subclasses(location, name):
    import torchao.optim

    def make(seed):
        return Job(seed, width=128, optimizer=getattr(torchao.optim, name))

    with torch.compiler.set_stance("force_eager"):
        job = make(0).train(2)
        moment = job.optim.state[job.model[0].weight]["exp_avg"]
        assert type(moment) is not torch.Tensor
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.save(2)
            expected = copy_of(job.train(2).model)
            ckpt.restore()
        assert job.optim.state[job.model[0].weight]["exp_avg"].codes.data_ptr() == (
            moment.codes.data_ptr()
        )
        assert_same(copy_of(job.train(2).model), expected)
        resumed = make(1)
        stillframe.Checkpointer(location, resumed.state).restore()
        assert type(resumed.optim.state[resumed.model[0].weight]["exp_avg"]) is type(moment)
        assert_same(copy_of(resumed.train(2).model), expected)


schedulers = torch.optim.lr_scheduler
SCHEDULERS = {
    "MultiStepLR": lambda optim: schedulers.MultiStepLR(optim, [2, 5, 5]),
    "LambdaLR": lambda optim: schedulers.LambdaLR(optim, lambda step: 1 / (1 + step)),
    "OneCycleLR": lambda optim: schedulers.OneCycleLR(optim, 0.1, total_steps=9),
    "CyclicLR": lambda optim: schedulers.CyclicLR(optim, 0.01, 0.1, 2),
    "WarmRestarts": lambda optim: schedulers.CosineAnnealingWarmRestarts(optim, 2, 2),
    "SequentialLR": lambda optim: schedulers.SequentialLR(
        optim, [schedulers.LinearLR(optim), schedulers.CosineAnnealingLR(optim, 5)], [4]
    ),
    "Plateau": lambda optim: schedulers.ReduceLROnPlateau(optim, patience=1),
}


class ScaledJob(Job):
    def __init__(self, seed, scheduler):
        super().__init__(seed)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.sched = scheduler(self.optim)
        self.state |= {"scaler": self.scaler, "sched": self.sched}

    def train(self, steps=1):
        for _ in range(steps):
            self.optim.zero_grad()
            self.scaler.scale(self.model(torch.randn(8, self.width)).square().mean()).backward()
            self.scaler.step(self.optim)
            self.scaler.update()
            self.sched.step(*[1.0] * isinstance(self.sched, schedulers.ReduceLROnPlateau))
        return self


@pytest.mark.parametrize("name", SCHEDULERS)
def test_grad_scaler_and_schedulers(location, name):
    assert_resumes(location, lambda seed: ScaledJob(seed, SCHEDULERS[name]))


def test_every_random_generator(location):
    state = {
        "python": random.Random(),
        "numpy": np.random.default_rng(),
        "philox": np.random.Generator(np.random.Philox()),
        "legacy": np.random.RandomState(),
        "torch": torch.Generator(),
    }

    def draw():
        # One Gaussian each, which leaves the second of its pair cached.
        own = [state[name].normal() for name in ("numpy", "philox", "legacy")]
        own += [state["python"].gauss(0, 1), torch.randn(1, generator=state["torch"]).item()]
        return [*own, random.gauss(0, 1), np.random.normal(), torch.randn(1).item()]

    with stillframe.Checkpointer(location, state) as ckpt:
        draw()
        ckpt.save(1)
        expected = [draw(), draw(), draw()]
        ckpt.restore()
        assert [draw(), draw(), draw()] == expected
        ckpt.restore(skip=["random"])
        assert draw()[:5] == expected[0][:5] and draw()[5:] != expected[1][5:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, 8], ids=["first epoch", "second epoch"])
def test_the_same_batches_follow_in_mid_epoch(location, workers, stop):
    def batches(seed, save_at=None):
        torch.manual_seed(seed)
        loader = StatefulDataLoader(range(24), batch_size=4, shuffle=True, num_workers=workers)
        with stillframe.Checkpointer(location, {"loader": loader}) as ckpt:
            step = ckpt.restore()
            while step < 18:
                for batch in loader:
                    step += 1
                    yield batch.tolist(), torch.rand(1).item()
                    if step == save_at:
                        ckpt.save(step)

    expected = list(batches(0, save_at=stop))
    assert list(batches(1)) == expected[stop:]


def test_a_loader_that_forgets_its_position_is_refused(location):
    with pytest.raises(stillframe.UsageError, match=r"store data: .*StatefulDataLoader"):
        stillframe.Checkpointer(location, {"data": torch.utils.data.DataLoader(range(4))})


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("group") / "file"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def compile_one_layer(model):
    model[0] = torch.compile(model[0])
    return model


WRAPPERS = {
    "compile": torch.compile,
    "DDP": nn.parallel.DistributedDataParallel,
    "both": lambda model: torch.compile(nn.parallel.DistributedDataParallel(model)),
    "one layer": compile_one_layer,
}


@pytest.mark.parametrize("side", ["saved", "live", "saved as a dict"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_prefixes_do_not_matter(location, one_rank, name, side):
    saved, live = Job().train().model, Job(1).model
    wrapped = WRAPPERS[name](live if side == "live" else saved)
    ends = {"live": (saved, wrapped), "saved": (wrapped, live)}.get(side)
    source, target = ends or (wrapped.state_dict(), live)
    move({"model": source}, {"model": target}, location)
    assert_same(list(copy_of(live).values()), list(copy_of(saved).values()))


def tied_model(seed, tied=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1000, 256), nn.Linear(256, 1000, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(location):
    saved, live = tied_model(0), tied_model(1)
    move({"model": saved}, {"model": live}, location)
    assert live[0].weight is live[1].weight
    assert_same(copy_of(live), copy_of(saved))
    assert stillframe.snapshots(location)[0].stored_bytes < 1.1 * saved[0].weight.nbytes


def test_weights_tied_only_here_are_refused(location):
    with pytest.raises(stillframe.MismatchError, match="is tied to model/"):
        move({"model": tied_model(0, tied=False)}, {"model": tied_model(1)}, location)


@pytest.mark.parametrize("saved_last", [True, False])
@pytest.mark.parametrize("live_last", [True, False])
def test_live_tensors_keep_their_strides_and_addresses(location, saved_last, live_last):
    def make(channels_last):
        layout = torch.channels_last if channels_last else torch.contiguous_format
        model = nn.Conv2d(3, 4, 3).to(memory_format=layout)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}

    saved, live = make(saved_last), make(live_last)
    saved["model"](torch.randn(1, 3, 5, 5)).sum().backward()
    saved["optim"].step()
    weight = live["model"].weight
    place = weight.data_ptr(), weight.stride()
    move(saved, live, location)
    assert (weight.data_ptr(), weight.stride()) == place
    assert live["optim"].state[weight]["exp_avg"].stride() == weight.stride()
    assert_same(copy_of(live), copy_of(saved))


def test_a_slice_is_restored_without_touching_its_neighbours(location):
    base = torch.zeros(4, 6)
    move({"x": torch.ones(4, 6)[:, ::2]}, {"x": base[:, ::2]}, location)
    assert base.tolist() == [[1, 0] * 3] * 4


def test_optimizer_state_that_exists_is_restored_in_place(location):
    saved, live = Job().train(2), Job(1).train()
    before = [value.data_ptr() for state in live.optim.state.values() for value in state.values()]
    move(saved.state, live.state, location)
    after = [value.data_ptr() for state in live.optim.state.values() for value in state.values()]
    assert after == before
    assert_same(copy_of(live.state), copy_of(saved.state))


def test_a_replaced_or_resized_tensor_is_saved_not_a_cached_pointer(location):
    job = Job().train()
    state = job.state | {"bank": {"grows": torch.ones(2)}}
    changes = [
        lambda: setattr(job.model[0].weight, "data", torch.randn(16, 16)),
        lambda: setattr(job.model[3], "bias", nn.Parameter(torch.randn(5))),
        lambda: state["bank"]["grows"].resize_(10_000).normal_(),
        lambda: state["bank"].update(grows=torch.arange(3), added=torch.ones(1)),
        lambda: state.update(model=Job(2).model),
    ]
    with stillframe.Checkpointer(location, state, every=1) as ckpt:
        for step, change in enumerate([lambda: None, *changes], 1):
            change()
            ckpt.step(step)
            ckpt.wait()
            assert_same(stillframe.load(location), copy_of(state))


def test_a_model_that_differs_is_refused_before_anything_is_overwritten(location):
    saved, live = Job().train(), Job(1).train()
    live.model[3] = nn.Linear(16, 5, bias=False)
    live.model[1].double()
    live.model.append(nn.PReLU())
    before, random_before = copy_of(live.state), torch.get_rng_state()
    with pytest.raises(stillframe.MismatchError) as refusal:
        move(saved.state, live.state, location)
    for difference in (
        "model/3.weight is float32[5, 16] here, and float32[16, 16] in the snapshot",
        "model/1.weight is float64[16] here, and float32[16] in the snapshot",
        "model/3.bias is only in the snapshot",
        "model/4.weight is not in the snapshot",
    ):
        assert difference in str(refusal.value)
    assert_same((copy_of(live.state), torch.get_rng_state()), (before, random_before))


@pytest.mark.parametrize(
    ("optimizer", "difference"),
    [
        (lambda model: torch.optim.SGD(model.parameters()), "is another optimizer"),
        (lambda model: torch.optim.Adamax(model.parameters()), "Adamax here, and AdamW in"),
        (
            lambda model: torch.optim.AdamW([*model[3].parameters(), *model[:3].parameters()]),
            r"another parameter here than model/0\.weight, at 0",
        ),
        (lambda model: torch.optim.AdamW(model[0].parameters()), r"groups of \[2\] parameters"),
    ],
)
def test_an_optimizer_that_differs_is_refused_or_skipped(location, optimizer, difference):
    saved, model = Job().train(), Job(1).model
    live = {"model": model, "optim": optimizer(model)}
    with pytest.raises(stillframe.MismatchError, match=difference):
        move(saved.state, live, location)
    stillframe.Checkpointer(location, live).restore(skip=["optim"])
    assert_same(copy_of(model), copy_of(saved.model))


def test_skip_leaves_part_of_a_model_and_refuses_an_unknown_name(location):
    saved, live = Job().model, Job(1).model
    live[3] = nn.Linear(16, 2)
    head = copy_of(live[3])
    move({"model": saved}, {"model": live}, location, skip=["model/3"])
    assert_same((copy_of(live[0]), copy_of(live[3])), (copy_of(saved[0]), head))
    with pytest.raises(stillframe.UsageError, match="skip names 'modle'"):
        stillframe.Checkpointer(location, {"model": saved}).restore(skip="modle")


def test_entries_that_the_state_lacks_are_named(location, caplog):
    move(Job().state, {"model": Job(1).model}, location)
    assert "also holds optim" in caplog.text


def test_dicts_and_lists_are_restored_in_place(location):
    saved = {"log": [1.5, {"a": (1, 2)}], "bank": {"w": torch.ones(2), "new": np.arange(3)}}
    saved |= {"seen": {1, 2}, "recent": collections.deque([torch.ones(1)], 4)}
    weight = torch.zeros(2)
    live = {"log": [], "bank": {"w": weight, "stale": 1}, "seen": {3}}
    live["recent"] = collections.deque(maxlen=4)
    containers = list(live.values())
    move(saved, live, location)
    assert_same(containers, list(saved.values()))
    assert live["bank"]["w"] is weight


def test_lazy_modules_and_extra_state(location):
    class Counting(nn.Sequential):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    saved, live = Counting(nn.LazyLinear(3)), Counting(nn.LazyLinear(3))
    saved(torch.ones(7))
    saved.calls = 5
    move({"model": saved}, {"model": live}, location)
    assert_same(copy_of(live), copy_of(saved))


def test_an_average_of_the_weights_and_a_parametrization(location):
    class Averaged(Job):
        def __init__(self, seed):
            super().__init__(seed)
            nn.utils.parametrizations.spectral_norm(self.model[0])
            self.state["average"] = torch.optim.swa_utils.AveragedModel(self.model)

        def backward(self):
            self.state["average"].update_parameters(self.model)
            super().backward()

    assert_resumes(location, Averaged)


@pytest.mark.parametrize("part", ["module", "parameters", "aliases"])
def test_a_rollback_in_mid_step_ends_on_the_same_bits(location, part):
    def ending(interrupted):
        torch.manual_seed(0)
        experts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        optim, scaler = torch.optim.AdamW(experts.parameters()), torch.amp.GradScaler("cpu")
        model = {"parameters": [*experts.parameters()], "aliases": experts.state_dict()}

        def backward(expert):
            scaler.scale(experts[expert](torch.randn(2)).sum()).backward()

        def step():
            backward(0)
            scaler.step(optim)
            scaler.update()
            optim.zero_grad()

        state = {"model": model.get(part, experts), "optim": optim, "scaler": scaler}
        with stillframe.Checkpointer(location / str(interrupted), state) as ckpt:
            step()
            ckpt.save(1)
            if interrupted:
                backward(0)
                backward(1)
                scaler.unscale_(optim)
                ckpt.restore()
            step()
        return copy_of(state)

    assert_same(ending(True), ending(False))


@pytest.mark.parametrize(
    ("skip", "left"),
    [([], 0), (["optim"], 0), (["model/3"], 2), (["model"], 6), (["model", "optim"], 6)],
)
def test_gradients_stay_where_nothing_is_restored(location, skip, left):
    job = Job().train()
    parameters = list(job.model.parameters())
    with stillframe.Checkpointer(location, job.state) as ckpt:
        gradients = [parameter.grad.clone() for parameter in parameters]
        ckpt.restore()
        assert_same([parameter.grad for parameter in parameters], gradients)
        ckpt.save(1)
        ckpt.restore(skip=skip)
    expected = [None] * (6 - left) + gradients[6 - left :]
    assert_same([parameter.grad for parameter in parameters], expected)


def test_a_gradient_that_lies_in_a_larger_buffer_is_zeroed_there(location):
    weight, buffer = nn.Parameter(torch.ones(2)), torch.ones(3)
    gradient = weight.grad = buffer[:2]
    with stillframe.Checkpointer(location, {"weight": weight}) as ckpt:
        ckpt.save(1)
        ckpt.restore()
    assert weight.grad is gradient
    assert buffer.tolist() == [0, 0, 1]


def test_gradients_that_the_state_holds_are_restored(location):
    held, loaded = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    held.grad, loaded.grad = torch.ones(2), torch.ones(2)
    loader = types.SimpleNamespace(
        state_dict=lambda: loaded.grad, load_state_dict=lambda grad: setattr(loaded, "grad", grad)
    )
    with stillframe.Checkpointer(location, {"all": [held, loaded, held.grad, loader]}) as ckpt:
        ckpt.save(1)
        (held + loaded).sum().backward()
        ckpt.restore()
    assert_same([held.grad, loaded.grad], [torch.ones(2)] * 2)


def test_autograd_notices_a_restore(location):
    job = Job()
    with stillframe.Checkpointer(location, job.state) as ckpt:
        ckpt.save(1)
        loss = job.model(torch.randn(8, 16)).sum()
        ckpt.restore()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_moments_of_a_skipped_parameter_of_another_shape_are_refused(location):
    saved, model = Job().train(), Job(1).model
    model[3] = nn.Linear(16, 2)
    live = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    with pytest.raises(stillframe.MismatchError, match=r"optim/state/4 .* is \[2, 16\] here"):
        move(saved.state, live, location, skip=["model/3"])


def test_state_that_a_graph_may_hold_is_not_freed(location):
    live = Job(1).train()
    live.optim.defaults["capturable"] = True
    with pytest.raises(stillframe.MismatchError, match="a CUDA graph may hold"):
        move(Job().state, live.state, location)


def test_an_object_that_clears_itself_as_it_loads(location):
    class Replay:
        def __init__(self, items):
            self.items = items

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items.zero_().add_(state["items"])

    live = Replay(torch.ones(3))
    move({"replay": Replay(torch.full([3], 5.0))}, {"replay": live}, location)
    assert live.items.tolist() == [5, 5, 5]


def test_an_expanded_tensor_cannot_take_distinct_values(location):
    with pytest.raises(stillframe.MismatchError, match="x repeats one item"):
        move({"x": torch.arange(3.0)}, {"x": torch.zeros(1).expand(3)}, location)


def test_placeholders_that_have_grown_or_come_apart(location):
    saved = {"bank": {"t": torch.ones(5), "a": [1], "b": [2]}}
    live = {"bank": {"t": torch.zeros(0), **dict.fromkeys("ab", [])}}  # noqa: RUF024
    move(saved, live, location)
    assert_same(live, saved)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_whose_observers_resize_themselves(location):
    def make(seed):
        job = Job(seed)
        job.model[0].qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        torch.ao.quantization.prepare_qat(job.model, inplace=True)
        return job

    assert_resumes(location, make)
