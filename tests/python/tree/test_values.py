"""What stillframe.save() takes comes back from stillframe.load() with the same types and bits."""

import collections
import datetime
import decimal
import fractions
import pathlib
import random
import re
import time
import uuid
import zoneinfo

import numpy as np
import pytest
import torch
from helpers import assert_same, run_python
from settings import LONG

import stillframe


def round_trip(value, location, **options):
    stillframe.save(value, location)
    return stillframe.load(location, **options)


PLAIN = [
    None,
    True,
    -(2**63),
    2**63,
    -(7**6000),
    -0.0,
    1.0,
    5e-324,
    float("inf"),
    float("-inf"),
    float("nan"),
    complex(1, float("inf")),
    "",
    'é\U0001f600 "quoted" \\ \n \0 \ud800',
    b"\0\xff",
    bytearray(b"ab"),
    range(1, 2**70, 3),
    (),
    (1, [2, (3,)]),
    {1, "a", (2, 3)},
    frozenset({None}),
    {3: "int", "3": "text", (1, 2): "tuple", None: "none", 2.5: "float", b"b": "bytes"},
    {"$tensor": 0},
    {"a": 1, "$int": "5"},
    {"": {"a/b": 1, "a": {"b": 2}}},
    collections.Counter({30: 1, 80: 2}),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=5),
    pathlib.Path("a/\udcff"),
    pathlib.PureWindowsPath("c:/a"),
    datetime.date(1, 2, 3),
    datetime.time(1, 2, 3, 4, datetime.timezone.utc),
    datetime.datetime(2026, 1, 2, tzinfo=datetime.timezone(datetime.timedelta(hours=-3), "ART")),
    datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
    datetime.timedelta(-1, 2, 3),
    decimal.Decimal("-1.50"),
    fractions.Fraction(-(2**70), 3),
    uuid.UUID(int=5),
    np.float32(1.5),
    np.float64("nan"),
    np.bool_(True),
    np.uint64(2**64 - 1),
    np.str_("text"),
    np.datetime64("2020-02-29"),
    torch.Size([2, 3]),
    torch.bfloat16,
    torch.__version__,
    torch.device("cuda:1"),
]


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: type(value).__name__)
def test_plain_values_come_back_as_themselves(location, value):
    loaded = round_trip(value, location)
    assert_same(loaded, value)
    assert isinstance(value, (int, set)) or repr(loaded) == repr(value)


def test_containers_keep_their_settings(location):
    tally, recent = round_trip(
        [collections.defaultdict(int), collections.deque(maxlen=2)], location
    )
    assert (tally.default_factory, recent.maxlen) == (int, 2)


TORCH_DTYPES = [
    getattr(torch, name)
    for name in [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
        "complex64",
        "complex128",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
    ]
]


def random_bits(shape, dtype):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


@pytest.mark.parametrize("dtype", [*TORCH_DTYPES, torch.bool], ids=str)
def test_every_dtype_keeps_its_bits_in_any_layout(location, dtype):
    def layouts():
        def make():
            return torch.rand(6, 8) < 0.5 if dtype is torch.bool else random_bits((6, 8), dtype)

        return {"plain": make(), "turned": make().t(), "sliced": make()[1::2, ::3]}

    saved, live = layouts(), layouts()
    assert_same(round_trip({"x": saved}, location)["x"], saved)
    live["plain"] = random_bits((8, 6), dtype).t()
    stillframe.Checkpointer(location, {"x": live}).restore()
    assert_same(live, saved)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i2"),
        np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1),
        np.arange(24)[::-3],
        np.arange(24, dtype=np.float16).reshape(4, 6)[1:, ::2],
        np.broadcast_to(np.arange(3), (4, 3)),
        np.array(7),
        np.empty((0, 3)),
        np.array(["a", "bcd"]),
        np.array(["2020-01-01"], dtype="datetime64[ns]"),
        np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "i1"), ("b", "<f8")]),
        np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "i1"), ("b", "<f8")])["b"],
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_numpy_arrays(location, array):
    assert_same(round_trip(array, location), array)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3.5),
        torch.empty(0),
        torch.empty(3, 0, 2),
        torch.ones([1] * 20),
        torch.arange(3.0).expand(5, 3),
        torch.arange(10.0).unfold(0, 4, 2),
        torch.tensor([1 + 2j, 3 - 4j]).conj(),
        torch.tensor([1 + 2j, 3 - 4j]).conj().imag,
        torch.arange(2**18 + 1.0),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
        torch.ones(2, requires_grad=True),
    ],
    ids=lambda tensor: str(list(tensor.shape)),
)
def test_tensors_of_any_shape(location, tensor):
    loaded = round_trip(tensor, location)
    assert_same(loaded, tensor)
    assert loaded.requires_grad == tensor.requires_grad


@pytest.mark.parametrize(
    "odd",
    [
        torch.ones(2),
        torch.ones(2, 3).t(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
        torch.tensor([1j]).conj().imag,
        np.ones(2),
        None,
    ],
    ids=range(7),
)
@pytest.mark.parametrize("key", ["$x", 5, True, -(2**70), "\0"], ids=range(5))
def test_one_odd_entry_among_many_tensors(location, key, odd):
    name = str if isinstance(key, str) else int
    flat = {name(n): torch.randn(n) for n in range(2, 12)}
    nested = {n: {name(1): torch.randn(1), name(2): torch.randn(2)} for n in range(10)}
    tree = [flat | {key: odd}, nested, nested | {10: {key: odd, name(2): torch.ones(2)}}]
    loaded = round_trip(tree, location)
    assert_same(loaded, tree)
    assert getattr(loaded[0][key], "requires_grad", 0) == getattr(odd, "requires_grad", 0)


def test_views_of_one_storage_are_stored_once_and_stay_tied(location):
    base = torch.randn(512, 512)
    views = {"base": base, "same": base, "row": base[7], "column": base[:, 3], "t": base.t()}
    loaded = round_trip(views, location)
    assert_same(loaded, views)
    assert stillframe.snapshots(location)[0].stored_bytes < 1.1 * base.nbytes
    loaded["base"][7, 3] = 99
    assert loaded["same"][7, 3] == loaded["row"][3] == loaded["column"][7] == 99
    assert loaded["t"][3, 7] == 99


def test_a_small_view_does_not_drag_its_storage_along(location):
    base = torch.randn(1024, 1024)
    views = [base[5, :10], base[100:, 700]]
    assert_same(round_trip(views, location), views)
    assert stillframe.snapshots(location)[0].stored_bytes < 2**16


def random_tree(rng, bases, depth=0):
    kind = rng.randrange(6 if depth < 4 else 3)
    if kind == 0:
        return rng.choice(PLAIN)
    if kind in (1, 2):
        view = rng.choice(bases)
        view = view[tuple(slice(rng.randrange(n), None, rng.randint(1, 3)) for n in view.shape)]
        order = rng.sample(range(3), 3)
        return view.permute(order) if isinstance(view, torch.Tensor) else view.transpose(order)
    items = [random_tree(rng, bases, depth + 1) for _ in range(rng.randrange(5))]
    if kind == 3:
        return dict(zip(rng.sample(["a", "a/b", "$", "0", 0, (1,), None], len(items)), items))  # noqa: B905
    return items if kind == 4 else tuple(items)


@pytest.mark.parametrize("seed", range(400 if LONG else 40))
def test_random_trees_of_views_and_values(location, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    bases = [random_bits((5, 6, 7), rng.choice(TORCH_DTYPES)) for _ in range(3)]
    bases += [torch.randn(4, 5, 6).numpy(), random_bits((3, 700, 600), torch.uint8)]
    tree = [random_tree(rng, bases) for _ in range(6)]
    assert_same(round_trip(tree, location), tree)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        lambda: 0,
        {random.Random(): 1},
        {(1, torch.nn.ReLU())},
        time.gmtime(0),
        datetime.time(tzinfo=datetime.tzinfo()),
        fractions.Fraction(1, 2**70000),
        collections.defaultdict(lambda: 0),
        np.array([object()]),
        np.ma.array([1]),
        torch.empty(1, device="meta"),
        torch.nn.Linear,
        {torch.ones(1)},
        {torch.ones(1): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_at_once_by_its_path(location, value):
    state = {"outer": {"inner": [0, value]}}
    for attempt in (stillframe.save, lambda state, to: stillframe.Checkpointer(to, state)):
        with pytest.raises(stillframe.UsageError, match="cannot store outer/inner/1: "):
            attempt(state, location)
    assert not location.exists()


def test_a_state_that_holds_itself_is_refused(location):
    loop = []
    loop.append(loop)
    with pytest.raises(stillframe.UsageError, match="hold itself"):
        stillframe.save(loop, location)


def test_the_deepest_state_that_is_taken_loads_and_restores(location):
    def nest(leaf):
        for _ in range(98):
            leaf = collections.OrderedDict({1: leaf})
        return {"deep": leaf}

    saved, live = nest(torch.ones(1)), nest(torch.zeros(1))
    assert_same(round_trip(saved, location), saved)
    stillframe.Checkpointer(location, live).restore()
    assert_same(live, saved)


def test_keys_reads_only_those_entries(location):
    state = {"model": {"a.w": torch.ones(2), "b": 1}, "optim": {"state": {0: torch.ones(1)}}}
    assert_same(round_trip(state, location, keys=["model"]), {"model": state["model"]})
    assert_same(
        stillframe.load(location, keys=["model/b", "optim/state/0"]),
        {"model": {"b": 1}, "optim": state["optim"]},
    )
    with pytest.raises(stillframe.NotFoundError, match=r"'modle' .*'model'.*It has model, optim"):
        stillframe.load(location, keys="modle")


def test_a_missing_device_is_refused(location):
    with pytest.raises(stillframe.UsageError, match="cuda:63"):
        round_trip(torch.ones(1), location, device="cuda:63")


class Labelled(torch.Tensor):
    pass


def test_a_subclass_comes_back_but_is_never_imported_by_a_snapshot(location):
    tensor = torch.ones(3).as_subclass(Labelled)
    tensor.label = "mine"
    loaded = round_trip(tensor, location)
    assert (type(loaded), loaded.label, loaded.tolist()) == (Labelled, "mine", [1, 1, 1])
    code = "import stillframe, sys; stillframe.load(sys.argv[1])"
    assert re.search("Labelled, which is not imported", run_python(code, location, status=1).stderr)


def test_a_module_is_walked_as_state_dict_would(location):
    class Extra(torch.nn.Linear):
        def get_extra_state(self):
            return {"calls": 3}

    def rename(module, state, prefix, metadata):
        state[prefix + "renamed"] = state.pop(prefix + "weight")

    layers = [torch.nn.Linear(2, 2, bias=False) for _ in range(5)]
    model = torch.nn.Sequential(*layers, Extra(2, 2), torch.nn.BatchNorm1d(2), layers[0])
    model.add_module("absent", None)
    model.register_buffer("passing", torch.ones(1), persistent=False)
    model.register_buffer("unset", None)
    layers[1].register_state_dict_post_hook(rename)
    layers[2].register_state_dict_pre_hook(lambda module, *_: module.weight.fill_(7).detach())
    layers[3]._save_to_state_dict = lambda state, prefix, _: state.update({prefix + "own": 1})
    layers[4]._version = 5
    stillframe.save(model, location)
    loaded = stillframe.load(location)
    assert loaded["2.weight"].eq(7).all()
    with torch.no_grad():
        assert_same(loaded, model.state_dict())
        assert dict(loaded._metadata) == dict(model.state_dict()._metadata)


def test_a_module_is_told_its_version_when_it_is_restored(location):
    class Versioned(torch.nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *others):
            self.told = metadata.get("version")

    stillframe.save({"model": Versioned(2, 2)}, location)
    model = Versioned(2, 2)
    stillframe.Checkpointer(location, {"model": model}).restore()
    assert model.told == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update(b=tensors["b"].view(3, 2)),
        lambda tensors: tensors.update(b=tensors["b"].view(torch.int32)),
        lambda tensors: tensors.update(z=tensors.pop("h")),
    ],
)
def test_a_change_that_moves_no_memory_is_seen_by_the_next_snapshot(location, change):
    tensors = {name: torch.randn(2, 3) for name in "abcdefgh"}
    with stillframe.Checkpointer(location, {"tensors": tensors}) as ckpt:
        ckpt.save(1)
        change(tensors)
        ckpt.save(2)
    assert_same(stillframe.load(location)["tensors"], tensors)
