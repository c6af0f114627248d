"""torch.distributed.checkpoint's own functions, on stillframe's writer and reader."""

import io
import json
import pickle
import runpy
import sys
import threading
from functools import partial

import numpy as np
import pages
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from finetuning import KILLED, die_once_durable, digest, example_command, forked, gpt2, samples
from helpers import (
    Job,
    assert_same,
    copy_of,
    end_lease,
    flip_bit,
    steps_in,
    stillframe_command,
    stored_file,
)
from settings import LONG
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader

import stillframe
from ranks import RankJob, on_ranks
from stillframe._arrays.torch import team
from stillframe.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_async(state, **options):
    return dcp.async_save(state, **options).result()


either_save = pytest.mark.parametrize("save", [dcp.save, save_async])


def refused(text):
    return pytest.raises((dcp.CheckpointException, stillframe.Error), match=text)


class Training:
    def __init__(self, job):
        self.model, self.optim = job.model, job.optim

    def state_dict(self):
        weights, moments = get_state_dict(self.model, self.optim)
        return {"model": weights, "optim": moments, "random": torch.get_rng_state()}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        torch.set_rng_state(state["random"])


def varied(seed):
    torch.manual_seed(seed)
    return {
        "tensors": {
            "scalar": torch.rand(()),
            "empty": torch.zeros(0, 3),
            "turned": torch.rand(3, 5).bfloat16().t(),
            "gaps": torch.rand(4, 6)[:, ::2],
            "mask": torch.full((4,), -torch.inf) * (seed + 1),
        },
        "list": [torch.rand(2), seed, {"deep": (seed, "a", b"\0" * seed, None)}],
        "values": [[seed, 2.5], {seed}],
        "pair": (torch.rand(2), seed),
        "array": np.arange(seed + 2),
        "step": 2**70 + seed,
    }


@either_save
def test_it_loads_what_dcps_own_files_do_and_unpickles_nothing(location, monkeypatch, save):
    save(varied(1), checkpoint_id=location / "own")
    dcp.load(expected := varied(2) | {"array": None}, checkpoint_id=location / "own")
    for module, name in [(torch, "save"), (torch, "load"), (pickle, "loads"), (pickle, "load")]:
        monkeypatch.delattr(module, name)
    save(varied(1), storage_writer=Writer(location, 5))
    found = varied(2) | {"array": None}
    addresses = [tensor.data_ptr() for tensor in found["tensors"].values()]
    dcp.load(found, storage_reader=Reader(location))
    assert_same(found, expected)
    assert_same(found, varied(1))
    assert [tensor.data_ptr() for tensor in found["tensors"].values()] == addresses
    assert_same(stillframe.load(location), varied(1))


def test_the_state_may_change_as_soon_as_async_save_returns(location):
    state = {"weight": torch.zeros(2**20), "list": [0]}
    future = dcp.async_save(state, storage_writer=Writer(location, 1))
    state["weight"] += 1
    state["list"][0] = 1
    future.result()
    assert_same(stillframe.load(location), {"weight": torch.zeros(2**20), "list": [0]})


def test_the_command_tags_and_retention_work_on_the_run(location):
    for step in range(1, 6):
        writer = Writer(location, step, keep=2, tag="best" if step == 2 else None)
        dcp.async_save({"x": torch.tensor(step)}, storage_writer=writer)
    writer.close()
    assert writer.stats()["committed"] == 5
    rows = json.loads(stillframe_command("ls", "--json", location).stdout)
    assert [(row["step"], row["attempt"]) for row in rows] == [(2, 1), (4, 1), (5, 1)]
    stillframe_command("verify", location)
    for step, reader in [(5, Reader(location)), (4, Reader(location, 4))]:
        dcp.load(state := {"x": torch.tensor(0)}, storage_reader=reader)
        assert state["x"] == reader.step == step
    dcp.load(state, storage_reader=Reader(location, tag="best"))
    assert state["x"] == 2


def test_only_a_writer_that_is_given_keep_prunes(location):
    for step in range(1, 6):
        dcp.save({"x": step}, storage_writer=Writer(location, step, keep=5))
    for step, tag in [(6, "best"), (7, None)]:
        dcp.save({"x": step}, storage_writer=(writer := Writer(location, step, tag=tag)))
        writer.close()
        assert steps_in(location) == list(range(1, step + 1))


def test_a_job_that_starts_over_deletes_nothing(location):
    for step in (10, 20, 1, 2, 3):
        dcp.save({"x": step}, storage_writer=(writer := Writer(location, step, keep=2)))
    writer.close()
    assert (sorted(steps_in(location)), Reader(location).step) == ([2, 3, 10, 20], 3)


def test_load_planners_other_dtypes_and_a_checkpointers_snapshot(location):
    job = Job().train()
    with stillframe.Checkpointer(location, job.state | {"notes": {"n": 3}}) as ckpt:
        ckpt.save(1)
    seen = []

    class Own(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            seen.append(torch.load(value))

    other = Job(seed=1).train()
    state = {"model": other.model.double(), "optim": other.optim, "notes": {"n": 0}, "new": 1}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, storage_reader=Reader(location), planner=planner)
    assert_same(copy_of(other.model.float()), copy_of(job.model))
    assert state["notes"] == {"n": 3}
    dcp.load({"notes": {"n": 0}}, storage_reader=Reader(location), planner=Own())
    assert seen == [3]


def test_a_failure_in_the_background_reaches_the_future(location):
    save_async({"x": 1}, storage_writer=Writer(location, 1))
    end_lease(location)
    forked(partial(stillframe.save, {"x": 5}, location, 5))
    for step in (2, 3):
        with refused("later job|taken over"):
            save_async({"x": step}, storage_writer=Writer(location, step))
    assert stillframe.load(location) == {"x": 5}


def test_an_address_reaches_the_library_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refused("cannot use webdav://host/run: "):
        dcp.save({"x": 1}, storage_writer=Writer("webdav://host/run", 1))
    assert not list(tmp_path.iterdir())


def test_what_cannot_work_is_refused_with_the_remedy(location):
    class Rounding(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value.half()

    state, writer = {"x": torch.ones(2)}, partial(Writer, location, 1)
    assert Reader(location).step is None
    with refused("has no snapshot"):
        dcp.load(state, storage_reader=Reader(location))
    with pytest.raises(TypeError, match="argument 'every'"):
        writer(every=2)
    with refused("Leave checkpoint_id out"):
        dcp.save(state, storage_writer=writer(), checkpoint_id=location / "step-1")
    with refused("Rounding has its own transform_object"):
        dcp.save(state, storage_writer=writer(), planner=Rounding())
    with refused("Leave async_stager out"):
        save_async(state, storage_writer=writer(), async_stager=BlockingAsyncStager())
    with refused("cannot store a/b: it is a _io.BytesIO"):
        save_async({"a": {"b": io.BytesIO()}}, storage_writer=writer())
    with refused("cannot store a.b: it is a Linear, which DCP would pickle"):
        save_async({"a": {"b": torch.nn.Linear(1, 1)}}, storage_writer=writer())
    with refused("Leave async_checkpointer_type out"):
        pickle.dumps(writer())
    assert steps_in(location) == []
    with refused("Pass it as storage_writer"):
        save_async(state, checkpoint_id=location / "own", async_stager=writer())
    with refused("Rounding has its own transform_object"):
        save_async(state, storage_writer=writer(), planner=Rounding())
    with refused("step 7"):
        Reader(location, 7)
    with refused("Size mismatch"):
        dcp.load({"x": torch.ones(3)}, storage_reader=Reader(location))


# ---- Ranks ----


@pytest.mark.parametrize(("kind", "save"), [("fsdp", save_async), ("tp", dcp.save)])
def test_shards_load_on_another_number_of_ranks(location, kind, save):
    def saving(rank):
        threads, start = set(), team.Team._start
        team.Team._start = lambda *a: (threads.add(threading.current_thread()), start(*a))
        job = RankJob(kind).train(2)
        state = {"job": Training(job), f"stage{rank}": torch.tensor(rank + 5)}
        group = dist.new_group(backend="gloo")
        save(state, storage_writer=Writer(location, 2), process_group=group)
        assert threads == {threading.main_thread()}
        return job.wholes(), job.train().wholes()

    def loading(rank):
        job = RankJob(kind if dist.get_world_size() == 2 else "fsdp", seed=1)
        state = {"job": Training(job), "stage0": torch.tensor(0), "stage1": torch.tensor(0)}
        dcp.load(state, storage_reader=Reader(location))
        assert (state["stage0"], state["stage1"]) == (5, 6)
        return job.wholes(), job.train().wholes()

    saved, next_step = on_ranks(2, saving)[0]
    assert_same(on_ranks(2, loading)[1], (saved, next_step))
    assert_same(on_ranks(3, loading)[2][0], saved)
    dcp.load({"job": Training(alone := RankJob("alone"))}, storage_reader=Reader(location))
    assert_same(alone.wholes(), saved)
    assert_same(stillframe.load(location)["job"]["model"]["0.weight"], saved["0.weight"])


def test_replicas_are_stored_once_and_all_ranks_pass_over_damage(location):
    def state(step, rank):
        return {"same": torch.full((2**20,), step), "own": torch.full((2**10,), step + rank)}

    def saving(rank):
        for step in (10, 20):
            dcp.save(state(step, rank), storage_writer=Writer(location, step))
        with refused("saving on 1 of the job's 2 ranks"):
            dcp.save({}, storage_writer=Writer(location, 30), no_dist=True)

    def loading(rank):
        found, reader = {"own": state(0, 0)["own"]}, Reader(location)
        dcp.load(found, storage_reader=reader)
        with refused("the ranks chose different snapshots"):
            dcp.load(found, storage_reader=Reader(location, 10 + 10 * rank))
        with refused("DamagedError: cannot load step 20"):
            dcp.load(found, storage_reader=Reader(location, 20))
        dcp.load(found, storage_reader=reader)
        return reader.step, found["own"].unique().tolist()

    on_ranks(2, saving)
    assert stillframe.snapshots(location)[-1].stored_bytes < 1.1 * 8 * 2**20
    for path in location.glob("step-0000000020.*.data.sf"):
        if (at := path.read_bytes().find(state(20, 1)["own"].numpy().tobytes())) >= 0:
            flip_bit(path, 8 * at)
    assert on_ranks(2, loading) == [(10, [10]), (10, [11])]


def test_one_process_passes_over_damage(location, caplog):
    for step in (1, 2):
        dcp.save({"x": torch.full((9,), step), "n": step}, storage_writer=Writer(location, step))
    flip_bit(stored_file(location, 2, "data"))
    dcp.load(state := {"x": torch.zeros(9), "n": 0}, storage_reader=(reader := Reader(location)))
    assert_same((reader.step, state), (1, {"x": torch.ones(9), "n": 1}))
    assert "Loading step 1 instead" in caplog.text


# ---- Whole jobs ----


class FineTuning(Training):
    def __init__(self):
        self.model = gpt2(LONG)
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optim)
        self.loader = StatefulDataLoader(samples(12, LONG), 2, shuffle=True)

    def run(self, location=None, die_after=None):
        state = {"job": self, "scheduler": self.scheduler, "data": self.loader}
        done, saving, batches = 0, None, iter(self.loader)
        if location and (reader := Reader(location)).step:
            dcp.load(state, storage_reader=reader)
            with torch.random.fork_rng():
                done, batches = reader.step, iter(self.loader)
        for step, batch in enumerate(batches, done + 1):
            self.model(**batch).loss.backward()
            self.optim.step()
            self.optim.zero_grad()
            self.scheduler.step()
            if location and step % 2 == 0:
                saving = dcp.async_save(state, storage_writer=Writer(location, step, keep=1))
            if step == die_after:
                die_once_durable(location, step - 1)
        if saving:
            saving.result()
        return digest(self.model, self.optim), done


def test_gpt2_that_is_killed_ends_on_the_same_bits(location):
    """Pretrained distilgpt2 in a long run."""
    ending, _ = forked(lambda: FineTuning().run())
    assert forked(lambda: FineTuning().run(location / "whole")) == (ending, 0)
    assert forked(lambda: FineTuning().run(location / "killed", die_after=3)) == KILLED
    assert forked(lambda: FineTuning().run(location / "killed")) == (ending, 2)


def test_the_pages_example_runs_and_resumes(location, monkeypatch):
    monkeypatch.chdir(location.parent)
    example, endings = pages.examples("dcp")[0], []
    for code in (example, example.replace("31", "41"), example.replace("31", "41")):
        torch.manual_seed(len(endings) % 2)
        exec(code.replace("run1", "run2") if len(endings) == 2 else code, names := {})
        endings.append((names["reader"].step, digest(names["model"], names["optim"])))
    assert [step for step, _ in endings] == [None, 30, None]
    assert endings[1][1] == endings[2][1]


def test_the_example_goes_on_with_another_number_of_ranks(tmp_path):
    command = example_command(tmp_path, "with_dcp.py", "run")

    def job(steps):
        sys.argv = [*command, "--steps", str(steps)]
        runpy.run_path(command[0], run_name="__main__")

    assert forked(partial(job, 2), 2) is None
    assert forked(partial(job, 3), 3) is None
    rows = stillframe.snapshots(tmp_path / "run")
    assert [(row.step, row.ranks, row.abandoned) for row in rows] == [(2, 2, False), (3, 3, False)]
    optimizer = stillframe.load(tmp_path / "run")["training"]["optim"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {3}
