"""Ranks that hold different things: the stages of a pipeline, experts, and data positions."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same, stillframe_command
from settings import LONG
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe
from ranks import RankJob, on_ranks
from stillframe._core.reader import Reader, Reading
from stillframe._core.resharding import _joined_record
from stillframe.dcp import Reader as DcpReader
from stillframe.dcp import Writer

LAYERS = range(6)


class Stage:
    """Its layers are alike in shape, and each has gradients of its own, wherever it stands."""

    def __init__(self, layers, mesh=None, seed=0, lr=0.01):
        self.model = nn.ModuleDict()
        for layer in layers:
            torch.manual_seed(100 * seed + layer)
            self.model[str(layer)] = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5))
            if mesh:
                fully_shard(self.model[str(layer)], mesh=mesh)
        groups = [[p for p in self.model.parameters() if p.ndim == n] for n in (2, 1)]
        self.optim = torch.optim.AdamW(
            [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=lr
        )
        self.sched = torch.optim.lr_scheduler.StepLR(self.optim, 1, 0.9)
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched}

    def train(self, steps):
        for _ in range(steps):
            for parameter in self.model.parameters():
                parameter.grad = parameter.detach() * 3 - 1
            self.optim.step()
            self.sched.step()
        return self

    def wholes(self):
        found = dict(self.model.named_parameters())
        found |= {f"{name}/avg": self.optim.state[p]["exp_avg"] for name, p in found.items()}
        return {
            name: (t.full_tensor() if isinstance(t, DTensor) else t).detach()
            for name, t in found.items()
        }


def stage_of(cuts, width=1, **options):
    shape = (len(cuts), width)
    mesh = width > 1 and init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp"))["dp"]
    return Stage(cuts[dist.get_rank() // width], mesh or None, **options)


def save(location, state, step=2):
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.save(step)


def restore(location, state, **options):
    with stillframe.Checkpointer(location, state, timeout_seconds=30) as ckpt:
        return ckpt.restore(**options)


def refusal(location, state, **options):
    with pytest.raises(stillframe.MismatchError) as error:
        restore(location, state, **options)
    return str(error.value)


def assert_continues(found):
    expected = Stage(LAYERS).train(3).wholes()
    assert set().union(*found) == expected.keys()
    for wholes in found:
        assert_same(wholes, {name: expected[name] for name in wholes})


HALVES = [(0, 1, 2), (3, 4, 5)]


@pytest.mark.parametrize("width", [1, 2] if LONG else [2])
def test_a_pipeline_resumes_with_other_stages_and_loads_whole(location, width):
    on_ranks(2 * width, lambda _: save(location, stage_of(HALVES, width).train(2).state))

    def resume(cuts, width):
        stage = stage_of(cuts, width, seed=1)
        assert restore(location, stage.state) == 2
        return stage.train(1).wholes()

    for cuts, other in ([(0, 1), (2, 3), (4, 5)], 1), ([(5, 0), (1, 2, 3, 4)], width):
        assert_continues(on_ranks(len(cuts) * other, lambda _, c=cuts, w=other: resume(c, w)))
    alone = Stage(LAYERS, seed=1)
    assert restore(location, alone.state) == 2
    assert_continues([alone.train(1).wholes()])

    loaded, alone = stillframe.load(location), Stage(LAYERS, seed=1)
    for name, thing in alone.state.items():
        thing.load_state_dict(loaded[name])
    assert_continues([alone.train(1).wholes()])
    last = stillframe.load(location, rank=2 * width - 1)
    assert_same(last["optim"], Stage(HALVES[1]).train(2).optim.state_dict())


def test_one_process_resumes_as_a_pipeline_and_that_again(location):
    save(location, Stage(LAYERS).train(1).state, 1)

    def main(_):
        for seed, cuts in enumerate([HALVES, [(0,), (1, 2, 3, 4, 5)]], 1):
            stage = stage_of(cuts, seed=seed)
            with stillframe.Checkpointer(location, stage.state) as ckpt:
                assert ckpt.restore() == seed
                stage.train(1)
                ckpt.save(seed + 1)
        return stage.wholes()

    assert_continues(on_ranks(2, main))


def test_a_layer_that_no_stage_holds_is_refused_unless_skipped(location):
    def main(rank):
        save(location, stage_of(HALVES).train(2).state | {f"head{rank}": nn.Linear(1, 1)})
        short = stage_of([(0, 1, 2, 3), (4,)]).state | {f"head{rank}": nn.Linear(1, 1)}
        assert "model/5.0.weight" in refusal(location, short)
        return restore(location, short, skip=["model/5"])

    assert on_ranks(2, main) == [2, 2]
    first = Stage(HALVES[0]).state | {"head0": nn.Linear(1, 1), "head1": nn.Linear(1, 1)}
    assert "model/3.0.weight" in refusal(location, first)
    whole = Stage(LAYERS).state | {"head0": nn.Linear(1, 1)}
    assert "holds head1, which no rank" in refusal(location, whole)
    assert restore(location, whole, skip=["head1"]) == 2


def test_stages_with_options_of_their_own_are_not_mixed(location):
    on_ranks(2, lambda rank: save(location, stage_of(HALVES, lr=0.1 + rank).train(2).state))
    assert "options differ by rank" in refusal(location, Stage(LAYERS).state)
    assert restore(location, Stage(LAYERS).state, skip=["optim", "sched"]) == 2
    assert len(stillframe.load(location)["optim"]["param_groups"]) == 4


def test_stages_may_stand_in_a_list_with_gaps(location):
    def stages(own):
        return {"stages": [Stage([n], seed=len(own)).model if n in own else None for n in (0, 1)]}

    def main(rank):
        save(location, stages([rank]))
        swapped = stages([1 - rank, 9])
        restore(location, swapped)
        assert swapped["stages"][rank] is None
        return swapped["stages"][1 - rank].state_dict()

    assert_same(on_ranks(2, main)[::-1], stillframe.load(location)["stages"])
    assert_same(stillframe.load(location)["stages"][1], Stage([1], seed=1).model.state_dict())


def test_the_records_of_a_regrouped_module_are_joined():
    own = {"frozen": ["a"], "masks": {"a": 1}, "class": "own"}
    other = {"frozen": ["b", "a"], "masks": {"b": 2}, "class": "other"}
    expected = {"frozen": ["a", "b"], "masks": {"a": 1, "b": 2}, "class": "own"}
    assert _joined_record([own, other]) == expected


def test_an_unchanged_job_reads_no_other_part_and_a_failed_rank_leaves_none_waiting(location):
    def main(rank):
        state = stage_of(HALVES).train(2).state | {"expert": nn.Linear(2, 2), "at": {"n": rank}}
        save(location, state)
        opened, contents = set(), Reader.contents
        Reader.contents = lambda self, number: opened.add(number) or contents(self, number)
        assert restore(location, state) == 2 and opened == {rank}
        with stillframe.Checkpointer(location, state, timeout_seconds=30) as ckpt:
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    patch.setattr(Reading, "_decode", lambda _: 1 / 0)
                with pytest.raises((stillframe.Error, ZeroDivisionError), match="division by zero"):
                    ckpt.restore()
            return ckpt.restore()

    assert on_ranks(2, main) == [2, 2]


# ---- What differs by rank under one name ----


def own_things(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 600 * 600))
    model(torch.full([2, 3], float(rank)))
    # The second of its chunks, on the last rank alone.
    model[2].bias.data[-1] += rank == 2
    optim = torch.optim.SGD(model[0].parameters(), lr=0, momentum=0.9)
    model[0].bias.grad = torch.full([3], float(rank))
    optim.step()
    return {
        "model": model,
        "optim": optim,
        "data": {"file": "a", "offset": rank, "own": {f"rank{rank}": {"at": 1}}},
        "meters": {"loss": 0.5 * rank, "sum": torch.tensor(1.0 * rank), "recent": [0.1] * rank},
        "generators": [torch.Generator().manual_seed(rank), random.Random(rank)],
        "noise": {"state": random.Random(rank).getstate()},
    }


def test_what_belongs_to_one_rank_is_named_and_what_drifts_resumes(location, tmp_path):
    def main(rank):
        save(location, own_things(rank))
        return restore(location, own_things(5))

    assert on_ranks(3, main) == [2] * 3
    skip = ["model/2.bias", "optim", "data/offset", "data/own"]
    state = own_things(7)
    named = "model/2.bias, optim, data/offset, data/own/rank0/at, data/own/rank1/at, data/own/rank2"
    assert f"to another: {named}/at. " in refusal(location, state)
    assert state["data"]["offset"] == 7

    def fewer(rank):
        assert "model/2.bias" in refusal(location, own_things(7), skip=skip[1:])
        state = own_things(7)
        restore(location, state, skip=skip)
        assert_same(state["model"][1].running_mean, own_things(rank)["model"][1].running_mean)

    on_ranks(2, fewer)
    with pytest.raises(stillframe.MismatchError, match=r"as model/2\.bias, optim, and no rank"):
        stillframe.load(location)
    assert stillframe.load(location, keys=["data", "model/0.weight"])["data"]["offset"] == 0
    assert stillframe.load(location, rank=2)["optim"]["state"][1]["momentum_buffer"][0] == 2
    for key, names in ("model", "2.bias"), ("optim", "state.1.momentum_buffer"):
        result = stillframe_command("export", location, tmp_path / "out", "--key", key, status=1)
        assert f"different values as {names}, and" in result.stderr
    stillframe_command("export", location, tmp_path / "out", "--key", "meters")


class Holder:
    def __init__(self, rank, weight=0):
        self.net = nn.Sequential(nn.BatchNorm1d(2))
        self.net.register_buffer("usage", torch.full([4], rank))
        self.net[0].running_mean += rank
        self.net[0].weight.data += weight
        self.state_dict, self.load_state_dict = self.net.state_dict, self.net.load_state_dict


def test_a_module_within_another_object_is_judged_alike(location, tmp_path):
    def main(rank):
        state = {"model": Holder(rank), "expert": Holder(rank, rank)}
        save(location, state | {"counts": torch.full([4], rank)})

    on_ranks(2, main)
    state = {"model": Holder(5), "expert": Holder(5), "counts": torch.full([4], 5)}
    assert "another: expert/0.weight, counts. " in refusal(location, state)
    assert restore(location, state, skip=["expert", "counts"]) == 2
    with pytest.raises(stillframe.MismatchError, match=r"as expert/0\.weight, and"):
        stillframe.load(location)
    stillframe_command("export", location, tmp_path / "out")
    stillframe_command("export", location, tmp_path / "out", "--key", "expert", status=1)


def test_replicas_of_a_shard_that_differ_are_refused(location, tmp_path):
    def build(shape):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        torch.manual_seed(0)
        return {"model": fully_shard(nn.Linear(4, 4), mesh=mesh)}

    def main(rank):
        state = build((2, 2))
        save(location / "alike", state)
        state["model"].bias.to_local().data.add_(rank == 3)
        save(location / "apart", state)
        assert restore(location / "apart", build((2, 2))) == 2
        assert restore(location / "alike", build((4,))) == 2
        assert "another: model/bias. " in refusal(location / "apart", build((4,)))

    location.mkdir()
    on_ranks(4, main)
    assert "another: model/bias. " in refusal(location / "apart", {"model": nn.Linear(4, 4)})
    stillframe_command("export", location / "alike", tmp_path / "out")
    result = stillframe_command("export", location / "apart", tmp_path / "out", status=1)
    assert "different values as bias," in result.stderr


def test_a_loaders_position_resumes_on_other_ranks_only_between_epochs(location):
    def loader(rank, ranks):
        return StatefulDataLoader(range(12), sampler=DistributedSampler(range(12), ranks, rank))

    def main(rank):
        data = loader(rank, 2)
        with stillframe.Checkpointer(location, {"data": data}, keep=None) as ckpt:
            for step, _ in enumerate(data, 1):
                if step == 2:
                    ckpt.save(step)
            ckpt.save(6)

    on_ranks(2, main)
    assert "skip=['data']" in refusal(location, {"data": loader(0, 1)}, step=2)
    data = loader(0, 1)
    assert restore(location, {"data": data}) == 6 and len(list(data)) == 12


def test_lightning_refuses_an_expert_on_other_ranks(location):
    from stillframe._adapters.lightning.checkpoint import LightningSource

    def main(rank):
        model = nn.Linear(2, 2)
        nn.init.constant_(model.weight, rank)
        nn.init.zeros_(model.bias)
        version = {"pytorch-lightning_version": [2]}
        save(location, {"state_dict": model, "loops": {"batches": rank}} | version)

    on_ranks(2, main)
    module = nn.Linear(2, 2)
    module.hparams = {}
    trainer = SimpleNamespace(
        lightning_module=module,
        datamodule=None,
        strategy=None,
        state=SimpleNamespace(fn="validate"),
    )
    with (
        stillframe.Checkpointer(location, LightningSource(trainer, [])) as ckpt,
        pytest.raises(stillframe.MismatchError, match=r"another: state_dict/weight\. "),
    ):
        ckpt.restore()


def test_dcp_refuses_an_expert_and_loads_buffers_and_random_state(location):
    def tree(job):
        model, optim = get_state_dict(job.model, job.optim)
        meters = {"losses": torch.rand(3)}
        return {"model": model, "optim": optim, "random": torch.get_rng_state(), "meters": meters}

    def main(rank):
        job = RankJob("ddp").train(2)
        dcp.save(tree(job), storage_writer=Writer(location, 1))
        job.model[4].weight.data += rank
        job.optim.state[job.model[0].bias]["exp_avg"] += rank
        dcp.save(tree(job), storage_writer=Writer(location, 2))
        dcp.load(tree(job), storage_reader=DcpReader(location))

    on_ranks(2, main)
    state = tree(RankJob("alone"))
    dcp.load(state, storage_reader=DcpReader(location, 1))
    with pytest.raises(dcp.CheckpointException, match=r"values as model/4\.weight, optim, and"):
        dcp.load(state, storage_reader=DcpReader(location))
    del state["optim"], state["model"]["4.weight"]
    dcp.load(state, storage_reader=DcpReader(location))
