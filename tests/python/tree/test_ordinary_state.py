"""What training code keeps beside its weights comes back, or is refused before any training."""

import argparse
import collections
import dataclasses
import enum
import json
import pathlib
import random
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from helpers import Job, assert_same, copy_of, run_python, stillframe_command
from omegaconf import DictConfig, OmegaConf
from torch import nn

import stillframe
from stillframe._core import preflight


def save(location, state, extra=None):
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.save(1, extra)


def restore(location, state, **options):
    with stillframe.Checkpointer(location, state) as ckpt:
        assert ckpt.restore(**options) == 1
        return ckpt.extra


# ---- Enums and records ----


class Phase(enum.IntEnum):
    WARM = 1
    MAIN = 2


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


class Bits(enum.IntFlag):
    LOW = 1


class Pair(NamedTuple):
    left: Any
    right: Any = 0


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    held: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    held: Any


VALUES = [
    Phase.MAIN,
    Parts.HEAD | Parts.BODY,
    Parts(0),
    Bits(9),
    {Phase.WARM: 1, Pair(1, Parts.HEAD): 2, Frozen(3): 3},
    {Phase.WARM},
    Pair([1], Pair(2)),
    Progress(3, Frozen(pathlib.Path("a"))),
    argparse.Namespace(a=1, b=types.SimpleNamespace(c=[2])),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_of_the_programs_classes_come_back_in_the_state_and_in_extra(location, value):
    save(location, {"s": [value]}, {"v": value})
    extra = restore(location, {"s": (live := [None])})
    listed = stillframe.snapshots(location)[0].extra
    for found in (live[0], extra["v"], listed["v"], stillframe.load(location)["s"][0]):
        assert_same(found, value)


def test_a_dataclass_at_the_top_is_restored_in_place_with_all_that_it_holds(location):
    def build(seed):
        job = Job(seed)
        return job, Progress(seed, Frozen(Pair(job.model, [job.optim, torch.rand(3)])))

    (job, saved), (other, live) = build(1), build(2)
    job.train(2)
    saved.added, live.dropped, held = 5, 6, live.held
    save(location, {"run": saved})
    restore(location, {"run": live})
    assert live.held is held and (live.epoch, live.added) == (1, 5)
    assert not hasattr(live, "dropped")
    assert_same(copy_of(other.state), copy_of(job.state))
    assert_same(held.held.right[1], saved.held.held.right[1])


def test_a_frozen_record_is_replaced_around_its_live_parts(location):
    save(location, {"s": [Frozen(Pair(torch.ones(2), [1, torch.eye(2).to_sparse()]))]})
    numbers, tensor, items = [Frozen(Pair(1, 2))], torch.zeros(2), []
    restore(location, {"s": (live := [Frozen(Pair(tensor, items))])})
    assert live[0].held.left is tensor and live[0].held.right is items
    assert tensor.tolist() == [1, 1] and items[1].is_sparse
    restore(location, {"s": numbers})
    assert numbers[0].held.left.tolist() == [1, 1] and numbers[0].held.right[1].is_sparse


def test_one_dataclass_in_two_places_may_come_apart(location):
    save(location, {"s": {"now": Progress(5), "best": Progress(3)}})
    restore(location, {"s": (live := dict.fromkeys(["now", "best"], Progress()))})
    assert live == {"now": Progress(5), "best": Progress(3)}


def test_local_classes_are_those_of_the_live_state_and_may_gain_fields(location):
    def build(*more):
        mode = enum.Enum("Mode", "A B")
        return mode, dataclasses.make_dataclass("Local", ["mode", *more])

    mode, local = build()
    save(location, {"s": local(mode.B)})
    mode, local = build("patience")
    build()
    restore(location, {"s": (live := local(mode.A, 3))})
    assert live == local(mode.B, 3)
    with pytest.raises(stillframe.Error, match="new field here, patience"):
        stillframe.load(location)


def test_no_method_of_a_named_class_runs(location):
    calls = []

    def trip(*arguments):
        calls.append(arguments)

    record = dataclasses.make_dataclass("Record", ["a"])
    pair, flags = collections.namedtuple("Two", "a"), enum.Flag("Flags", "A B")
    stillframe.save([record(1), pair(2), flags.A | flags.B], location)
    del flags._value2member_map_[3]
    flags._missing_ = classmethod(trip)
    for name in ("__new__", "__init__", "__post_init__", "__setstate__", "__setattr__", "_make"):
        setattr(record, name, trip)
        setattr(pair, name, trip)
    loaded = stillframe.load(location)
    assert (loaded[0].a, loaded[1].a, loaded[2].value, calls) == (1, 2, 3, [])


ELSEWHERE = """
import stillframe, sys
location = sys.argv[1]
print(stillframe.load(location, keys="plain"), stillframe.snapshots(location)[0].extra)
for key in ("record", "keyed"):
    try:
        stillframe.load(location, keys=key)
    except stillframe.Error as error:
        print(error)
assert not {"test_ordinary_state", "torch"} & sys.modules.keys()
"""


def test_an_unknown_class_is_never_imported_and_stops_only_its_own_part(location):
    state = {
        "plain": [1],
        "record": Progress(),
        "keyed": collections.OrderedDict({(Phase.WARM,): 1}),
    }
    save(location, state, {"at": Progress(2, Phase.MAIN), "best": torch.tensor(0.25)})
    lines = run_python(ELSEWHERE, location, cwd=pathlib.Path(__file__).parent).stdout.splitlines()
    assert lines[0] == "{'plain': [1]} {'at': {'epoch': 2, 'held': 'MAIN'}, 'best': 0.25}"
    assert "Progress, which is not imported" in lines[1]
    assert "Phase, which is not imported" in lines[2]
    assert "0.25" in stillframe_command("ls", "--json", location).stdout


def test_a_lost_member_is_refused_before_anything_is_overwritten(location):
    save(location, {"w": torch.ones(1), "s": [enum.Enum("Kind", "A B").B]})
    live = {"w": torch.zeros(1), "s": [enum.Enum("Kind", "A").A]}
    with pytest.raises(stillframe.Error, match="has no member B"):
        restore(location, live)
    assert live["w"] == 0
    restore(location, live, skip=["s"])


def test_the_last_step_is_stored_with_records_and_configs_as_they_were(location):
    state = {"p": Progress(1, [Pair([1])]), "cfg": OmegaConf.create({"a": {"b": 1}})}
    with stillframe.Checkpointer(location, state, every=100) as ckpt:
        ckpt.step(1, {"best": torch.tensor(0.5)})
        state["p"].epoch = state["p"].held[0].left[0] = state["cfg"].a.b = 2
    assert stillframe.load(location) == {"p": Progress(1, [Pair([1])]), "cfg": {"a": {"b": 1}}}
    assert stillframe.snapshots(location)[0].extra == {"best": 0.5}


def test_export_finds_the_tensors_in_records(location, tmp_path):
    stillframe.save({"model": Progress(1, Pair({Phase.MAIN: torch.ones(2)}))}, location)
    stillframe_command("export", location, tmp_path / "out.safetensors", "--key", "model/held")
    data = (tmp_path / "out.safetensors").read_bytes()
    assert "left.MAIN" in json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


# ---- Configs ----


class Attributes(dict):
    __getattr__ = dict.__getitem__


def test_configs_load_as_plain_dicts_and_lists(location):
    hydra = OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 2, "d": "???", "e": "${nowhere}"})
    others = [Attributes(a=1), collections.UserList([1]), types.MappingProxyType({"a": 1})]
    stillframe.save([hydra, *others], location)
    plain = {"a": [1, {"b": 2}], "c": 2, "d": "???", "e": "${nowhere}"}
    assert_same(stillframe.load(location), [plain, {"a": 1}, [1], {"a": 1}])


def test_a_live_config_keeps_its_class_its_flags_and_its_interpolations(location):
    def build():
        return OmegaConf.create({"head": {"width": "${width}"}, "width": 2, "sizes": [1, 2, 3]})

    saved, live, other = build(), build(), Attributes(a=0, w=(tensor := torch.zeros(1)))
    saved.width, saved.sizes, saved.best = 4, [7], {"loss": 1.0}
    OmegaConf.set_struct(live, True)
    stillframe.save({"cfg": saved, "other": Attributes(a=1, w=torch.ones(1))}, location, 1)
    restore(location, {"cfg": live, "other": other})
    assert OmegaConf.to_container(live) == OmegaConf.to_container(saved)
    assert OmegaConf.is_struct(live) and other.a == 1 and other.w is tensor and tensor == 1


def test_a_read_only_config_is_left_alone_or_refused(location):
    same, other = (OmegaConf.create({"a": {"b": b}}, flags={"readonly": True}) for b in (1, 2))
    save(location, {"s": [same]})
    restore(location, {"s": (live := [same])})
    assert live[0] is same
    restore(location, {"s": (live := [other])})
    assert live[0] is other and other.a.b == 2
    stillframe.save({"s": [same]}, location, 2)  # which has no record of the script
    with pytest.raises(stillframe.MismatchError, match=r"s/0/a .* read-only"):
        restore(location, {"s": [other]})


class Warmup(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, cfg):
        self.cfg, self.noise = cfg, random.Random(1)
        super().__init__(optimizer)

    def get_lr(self):
        return [self.cfg.rate.peak * self.noise.random()]


def test_an_optimizer_and_a_scheduler_built_from_a_config_resume_exactly(location):
    def build():
        cfg = OmegaConf.create({"betas": [0.8, 0.9], "rate": {"peak": 0.01}})
        job = Job()
        job.optim.param_groups[0]["betas"] = cfg.betas
        job.state["schedule"] = torch.optim.lr_scheduler.ChainedScheduler([Warmup(job.optim, cfg)])
        return job

    def train(job):
        for _ in range(2):
            job.train().state["schedule"].step()
        return copy_of(job.model)

    train(job := build())
    save(location, job.state)
    expected = train(job)
    restore(location, (job := build()).state)
    assert isinstance(job.state["schedule"]._schedulers[0].cfg, DictConfig)
    assert_same(train(job), expected)


# ---- Sparse and quantised tensors ----

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]
pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")


def sparse(layout, rows, size=6):
    dense = torch.rand(size, size) * (torch.arange(size) < rows)[:, None]
    return dense.to_sparse(layout=layout, blocksize=(2, 2) if layout in LAYOUTS[3:] else None)


@pytest.mark.parametrize("live_rows", [0, 4, 6])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sparse_tensors_are_restored_in_place_whatever_their_count(location, layout, live_rows):
    def build(rows):
        model = nn.Linear(2, 2)
        model.register_buffer("graph", sparse(layout, rows))
        model.mask = nn.Parameter(sparse(layout, rows))
        loose = [sparse(layout, rows), nn.Parameter(sparse(layout, rows))]
        return {"model": model, "loose": loose}

    def tensors(state):
        return [state["model"].graph, state["model"].mask, *state["loose"]]

    saved, live = build(4), build(live_rows)
    before = tensors(live)
    save(location, saved)
    restore(location, live)
    loaded = stillframe.load(location)["loose"]
    assert list(map(id, tensors(live))) == list(map(id, before))
    for found, expected in zip(before + loaded, tensors(saved) + saved["loose"], strict=True):
        assert (type(found), found.layout) == (type(expected), layout)
        assert found.requires_grad == expected.requires_grad
        assert_same(found.detach().to_dense(), expected.detach().to_dense())


@pytest.mark.parametrize("live", [(torch.sparse_csc, 2), (torch.sparse_csr, 2, 8)], ids=range(2))
def test_another_sparse_layout_or_shape_is_a_mismatch(location, live):
    save(location, {"t": sparse(torch.sparse_csr, 2)})
    with pytest.raises(stillframe.MismatchError, match="sparse_csr"):
        restore(location, {"t": sparse(*live)})


def test_unsorted_sparse_indices_load_and_those_out_of_bounds_do_not(location):
    def build(starts):
        return torch.sparse_csr_tensor(starts, [2, 0, 1], [1, 2, 3], (3, 3), check_invariants=False)

    stillframe.save({"good": build([0, 2, 2, 3]), "bad": build([0, 2, 9, 3])}, location)
    assert stillframe.load(location, keys="good")["good"].col_indices().tolist() == [2, 0, 1]
    with pytest.raises(stillframe.Error, match="not satisfied"):
        stillframe.load(location)


class Scaled(torch.Tensor):
    pass


def test_a_subclass_with_a_tensor_among_its_attributes_is_restored(location):
    saved, live = (torch.rand(2).as_subclass(Scaled) for _ in range(2))
    saved.scale, live.scale = torch.ones(1), torch.zeros(1)
    save(location, {"t": saved})
    restore(location, {"t": live})
    assert live.tolist() == saved.tolist() and live.scale == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["int8", "int8 with activations", "float8", "nf4"])
def test_torchaos_weights_are_restored_in_place_and_loaded(location, kind):
    from torchao import quantization as q
    from torchao.dtypes.nf4tensor import to_nf4

    def build():
        model = nn.Linear(64, 64)
        if kind == "nf4":
            model.weight = nn.Parameter(to_nf4(model.weight.detach(), 16, 16), requires_grad=False)
        else:
            configs = {"int8": q.Int8WeightOnlyConfig(), "float8": q.Float8WeightOnlyConfig()}
            q.quantize_(
                model, configs.get(kind, q.Int8DynamicActivationInt8WeightConfig(version=2))
            )
        return model

    def values(weight):
        return weight.get_original_weight() if kind == "nf4" else weight.dequantize()

    saved, live = build(), build()
    weight = live.weight
    save(location, {"model": saved})
    restore(location, {"model": live})
    assert live.weight is weight
    for found in (weight, stillframe.load(location)["model"]["weight"]):
        assert type(found) is type(weight) and torch.equal(values(found), values(saved.weight))


# ---- Tensors in extra ----


def test_0d_tensors_in_extra_come_back_as_tensors(location):
    dtypes = [torch.float64, torch.bfloat16, torch.float8_e5m2, torch.int64, torch.bool]
    extra = {str(dtype): torch.tensor(10 / 3).to(dtype) for dtype in [*dtypes, torch.complex64]}
    extra["worst"] = torch.tensor(float("inf"))
    loss = torch.ones((), requires_grad=True) / 3
    save(location, {}, {"many": extra, "loss": loss, "array": np.array(2.5)})
    expected = {"many": extra, "loss": loss.detach(), "array": np.float64(2.5)}
    assert_same(restore(location, {}), expected)
    with pytest.raises(stillframe.UsageError, match="extra/v: extra holds plain values and 0-d"):
        save(location, {}, {"v": torch.ones(1)})


def test_a_step_without_a_snapshot_reads_no_tensor_of_extra(location, monkeypatch):
    with stillframe.Checkpointer(location, {}, every=100) as ckpt, monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "item", None)
        assert not any(ckpt.step(n, {"loss": torch.tensor(n / 4)}) for n in (1, 2))
    assert stillframe.snapshots(location)[0].extra == {"loss": 0.5}


# ---- Refusals ----


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


class Ring(collections.UserList):
    def __init__(self):
        super().__init__()
        self._next = 0


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return {"then": print}


def with_buffer(buffer):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].register_buffer("odd", buffer)
    model[1].register_state_dict_pre_hook(lambda *_: sys.exit("a hook ran"))
    return model


REFUSED = {
    "s/0.odd: it is a quantized": lambda: with_buffer(torch.ones(1).to_mkldnn()),
    "s/0.odd: it has over 64": lambda: with_buffer(torch.ones([1] * 65)),
    "s/_extra_state/then": WithExtraState,
    "s/param_groups/0/then": lambda: torch.optim.SGD([{"params": [torch.ones(1)], "then": print}]),
    "s/0/held: it is a builtins.object": lambda: [Holder(object())],
    "s/held: it is read-only": lambda: Progress(1, np.broadcast_to(1, 3)),
    "its attribute _next": Ring,
    "is a bare Phase": lambda: Phase.WARM,
    "is a bare PosixPath": pathlib.Path,
    "s/right is a bare int in a Pair": lambda: Pair(torch.ones(1), 3),
    "s/held/1 is a bare str in a Frozen": lambda: Frozen(([], "a")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_not_come_back_is_refused_when_the_checkpointer_is_made(location, message):
    with pytest.raises(stillframe.UsageError, match=message):
        stillframe.Checkpointer(location, {"s": REFUSED[message]()})
    assert not location.exists()


def test_looking_into_a_state_allows_what_is_unfilled_and_leaves_no_trace():
    class Drawing(Holder):
        def state_dict(self):
            self.was_read = True
            return {"drawn": torch.rand(1), "late": self.held[0]}

    class Reading(Holder):
        def state_dict(self):
            sys.exit("a loader was read")

    state = {
        "lazy": nn.LazyLinear(2),
        "meta": nn.Linear(2, 2, device="meta"),
        "others": [Drawing([1]), Drawing([]), Reading([torch.utils.data.DataLoader([1])])],
    }
    before = torch.get_rng_state()
    preflight.check_state(state)
    assert_same(torch.get_rng_state(), before)
    assert not hasattr(state["others"][0], "was_read")


# ---- Adapters ----


@pytest.mark.filterwarnings("ignore")
def test_lightning_needs_no_class_of_a_hyperparameter_to_resume(location):
    import lightning

    from stillframe.lightning import Checkpoint

    class Model(lightning.LightningModule):
        def __init__(self, modes):
            super().__init__()
            self.save_hyperparameters()
            self.weight = nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for epochs in (1, 2):
        model, callback = Model([Parts.HEAD]), Checkpoint(location)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, callbacks=callback, **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader([0]))
    assert model.weight == 0.5
    assert stillframe.load(location, 1)["hyper_parameters"] == {"modes": ["Parts.HEAD"]}


@pytest.mark.filterwarnings("ignore")
def test_dcp_stores_records_and_configs_or_refuses_them(location):
    import torch.distributed.checkpoint as dcp

    from stillframe.dcp import Reader, Writer

    def build(n):
        cfg = OmegaConf.create({"a": {"b": n, "c": [n]}})
        return {"p": Progress(n, torch.tensor([n])), "phase": Phase(n), "pair": Pair(n), "cfg": cfg}

    dcp.save(build(2), storage_writer=(writer := Writer(location, 1)))
    # DCP itself loads into no mapping but a dict.
    dcp.load(live := build(1) | {"cfg": {"a": {"b": 0, "c": []}}}, storage_reader=Reader(location))
    assert live == build(2)
    for value in (Progress(1, nn.ReLU()), OmegaConf.create([{"a": 1}])):
        with pytest.raises(dcp.CheckpointException, match="cannot store v"):
            dcp.save({"v": value}, storage_writer=Writer(location, 2))
    writer.close()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_dcp_loads_a_sparse_tensor_with_another_count(location, layout):
    import torch.distributed.checkpoint as dcp

    from stillframe.dcp import Reader, Writer

    saved, live = {"t": sparse(layout, 4)}, {"t": sparse(layout, 2)}
    dcp.save(saved, storage_writer=(writer := Writer(location, 1)))
    dcp.load(live, storage_reader=Reader(location))
    writer.close()
    assert_same(live["t"].to_dense(), saved["t"].to_dense())
