"""Several real ranks of torch.distributed, saving to one location."""

import os
import resource
import signal
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, copy_of, flip_bit, steps_in, stillframe_command
from torch.distributed.optim import ZeroRedundancyOptimizer

import stillframe
from ranks import RankJob, on_ranks
from stillframe._arrays.torch.collectives import failed_collective
from stillframe._arrays.torch.team import Team
from stillframe._core.reader import Reader


def train_and_save(location, kind, **options):
    def main(rank):
        job = RankJob(kind, **options)
        with stillframe.Checkpointer(location, job.state, every=2) as ckpt:
            for step in range(1, 5):
                job.train()
                ckpt.step(step)
        return job.wholes(), job.own(), job.train(2).own()

    return on_ranks(4, main)


def part_of(location, step, rank, kind):
    (path,) = location.glob(f"step-{step:010d}.*-*-*.{rank}.{kind}.sf")
    return path


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp", "both"])
def test_ranks_resume_bit_for_bit_and_on_any_other_number(location, kind):
    width = 64 if kind in ("tp", "both") else 67
    saved = train_and_save(location, kind, width=width)
    stillframe_command("verify", location)

    def resume(kind, same):
        job = RankJob(kind, seed=9, width=width)
        with stillframe.Checkpointer(location, job.state) as ckpt:
            assert ckpt.restore() == 4
        return (job.own(), job.train(2).own()) if same else (job.wholes(), job.train().own())

    assert_same(on_ranks(4, lambda _: resume(kind, True)), [own[1:] for own in saved])
    wholes = saved[0][0]
    others = {"ddp": ("ddp", "fsdp"), "fsdp": ("fsdp", "fsdp"), "tp": ("tp", "fsdp")}
    for count, other in zip((2, 3), others.get(kind, ("fsdp", "fsdp")), strict=True):
        for found, _ in on_ranks(count, lambda _, other=other: resume(other, False)):
            # Under tensor parallelism alone, each rank trains its own copy of the last layers.
            for name in (name for name in wholes if kind in ("ddp", "fsdp") or name[0] in "02"):
                assert_same(found[name], wholes[name], name)
    loaded = stillframe.load(location)
    for found in (resume("alone", False)[0], loaded["model"]):
        for name in set(found) & set(wholes):
            assert_same(found[name], wholes[name], name)
    assert_same(loaded["optim"]["state"][0]["exp_avg"], wholes["0.weight/exp_avg"])


def test_a_rank_reads_only_the_shards_that_it_needs(location):
    def main(rank, step):
        job = RankJob("fsdp", seed=step, width=64)
        with stillframe.Checkpointer(location, {"layer": job.model[0]}) as ckpt:
            if step:
                return ckpt.save(step).wait()
            opened = []
            contents = Reader.contents
            Reader.contents = lambda s, r: opened.append(r) or contents(s, r)
            assert ckpt.restore() == 1
            return set(opened)

    on_ranks(4, lambda rank: main(rank, 1))
    assert on_ranks(2, lambda rank: main(rank, 0)) == [{0, 1}, {1, 2, 3}]


def test_replicas_are_stored_once_and_each_rank_writes_a_share(location):
    def main(rank):
        job = RankJob("ddp", width=1024).train()
        with stillframe.Checkpointer(
            location, job.state | {"mine": torch.full([999], rank)}
        ) as ckpt:
            ckpt.save(1)
        return ckpt.stats()["state_bytes"]

    size = on_ranks(4, main)[0]
    (row,) = stillframe.snapshots(location)
    assert row.ranks == 4 and size < row.stored_bytes < 1.02 * size
    for rank in range(4):
        assert 0.22 * size < part_of(location, 1, rank, "0.data").stat().st_size < 0.28 * size
        assert stillframe.load(location, rank=rank)["mine"].tolist() == [rank] * 999
    with pytest.raises(stillframe.NotFoundError, match=r"no rank 4\. Its ranks are 0 to 3"):
        stillframe.load(location, rank=4)
    stillframe_command("cp", location, location.with_name("copy"))
    assert_same(
        stillframe.load(location.with_name("copy"), rank=3), stillframe.load(location, rank=3)
    )


def test_replicas_that_come_apart_are_never_stored_as_one(location, caplog):
    def main(rank):
        weights = {name: torch.nn.Parameter(torch.zeros(4096)) for name in "abc"}
        with stillframe.Checkpointer(location, weights, every=2, keep=None) as ckpt:
            for step in range(1, 9):
                weights["a"].data += rank * (step == 4)
                ckpt.step(step)
                ckpt.wait()
            weights["b"].data += rank
            ckpt.save(9)
        return ckpt.stats()["dropped"], caplog.text

    for dropped, log in on_ranks(2, main):
        assert dropped == 1 and "on several ranks now differ" in log
    assert steps_in(location) == [2, 6, 8, 9]
    found = [[t[0].item() for t in stillframe.load(location, s, rank=1).values()] for s in (6, 9)]
    assert found == [[1, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize("kind", ["0.data", "manifest"])
def test_all_fall_back_when_one_ranks_part_is_damaged(location, kind, caplog):
    train_and_save(location, "fsdp")
    flip_bit(part_of(location, 4, 2, kind), 99)

    def resume(rank):
        with stillframe.Checkpointer(location, RankJob("fsdp", seed=9).state) as ckpt:
            return ckpt.restore(), "passing over step 4" in caplog.text

    assert on_ranks(4, resume) == [(2, True)] * 4
    assert on_ranks(3, resume) == [(2, True)] * 3
    flip_bit(part_of(location, 2, 1, kind), 99)

    def fail(rank):
        with pytest.raises(stillframe.DamagedError, match="No other snapshot can stand in"):
            resume(rank)

    on_ranks(4, fail)


def test_a_mismatch_on_one_rank_overwrites_nothing_on_any(location):
    def main(rank, size, value):
        state = {"w": torch.full([size], value)}
        with stillframe.Checkpointer(location, state) as ckpt:
            if value:
                return ckpt.save(1).wait()
            with pytest.raises(stillframe.MismatchError, match=r"w is int64\[6\] here") as error:
                ckpt.restore()
        return state["w"].sum().item(), str(error.value).startswith("on rank 1, ")

    on_ranks(2, lambda rank: main(rank, 5, 7))
    assert on_ranks(2, lambda rank: main(rank, 5 + rank, 0)) == [(0, True), (0, False)]


def test_the_automatic_schedule_takes_the_same_steps_on_all(location):
    def main(rank):
        taken = []
        with stillframe.Checkpointer(location, {"w": torch.zeros(9)}, keep=None) as ckpt:
            while len(taken) < 3:
                step = ckpt.extra.get("step", 0) + 1
                time.sleep(0.002 * rank)
                if ckpt.step(step, {"step": step}):
                    taken.append(step)
        return taken

    assert on_ranks(3, main) == [steps_in(location)] * 3


def test_a_rank_that_makes_no_call_is_named(location):
    def main(rank):
        with stillframe.Checkpointer(location, {"w": torch.zeros(9)}, timeout_seconds=3) as ckpt:
            if rank != 2:
                with pytest.raises(stillframe.RanksError, match="that rank 2 did not come to"):
                    ckpt.save(1)
            dist.barrier()
        if rank == 0:
            with pytest.raises(stillframe.RanksError, match="ranks 1, 2 made no Checkpointer"):
                stillframe.Checkpointer(location, {}, timeout_seconds=1)
            stillframe.Checkpointer(location, {}, distributed=False).close()

    on_ranks(3, main)


def test_ranks_that_disagree_are_told_how(location):
    def main(rank):
        with pytest.raises(stillframe.UsageError, match="differ in every"):
            stillframe.Checkpointer(location, {}, every=rank + 1)
        with stillframe.Checkpointer(location, {}) as ckpt:
            told = rf"called save\({rank}\) where another called save\({1 - rank}\)"
            with pytest.raises(stillframe.RanksError, match=told):
                ckpt.save(rank)
        with pytest.raises(stillframe.UsageError, match=r"one shared location.*ring of servers"):
            stillframe.Checkpointer(location / str(rank), {}, timeout_seconds=6)
        assert list((location / str(rank)).iterdir()) == []

    on_ranks(2, main)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_leaves_on_an_exception_gives_up_on_one_whose_part_never_comes(
    location, failing, caplog
):
    def main(rank):
        ckpt = stillframe.Checkpointer(
            location, {"x": torch.full([4], rank)}, every=2, timeout_seconds="1h"
        )
        for step in (1, 2, 3):
            ckpt.step(step)
            ckpt.wait()
        if rank != failing:
            return dist.barrier()
        with pytest.raises(ZeroDivisionError), ckpt:
            ckpt.step(4)
            raise ZeroDivisionError
        dist.barrier()
        return caplog.text

    said = on_ranks(2, main)[failing]
    assert ("rank 0 did not commit it" if failing else "s from rank 1") in said
    assert steps_in(location) == [2]


@pytest.mark.parametrize("cause", ["TIMEOUT", "abort"])
def test_after_a_failed_collective_no_step_is_stored_until_a_restore(location, cause, monkeypatch):
    """tests/python/gpu has NCCL's own failures."""
    error = SimpleNamespace(name="SUCCESS")
    nccl = SimpleNamespace(get_error=lambda: error)
    monkeypatch.setattr("stillframe._arrays.torch.collectives._nccl_backends", lambda: [nccl])

    def main(rank):
        weights, group = torch.ones(4), dist.new_group()
        with stillframe.Checkpointer(location, {"w": weights}, every=1, keep=None) as ckpt:
            ckpt.save(1).wait()
            weights.fill_(7)
            group.abort() if cause == "abort" else setattr(error, "name", cause)
            alone = partial(stillframe.save, weights, location / str(rank))
            for call in (ckpt.step, ckpt.save, alone):
                with pytest.raises(stillframe.RanksError, match=f"2 is not saved: .*{cause}"):
                    call(2)
            assert ckpt.restore() == 1
            ckpt.step(2)

    on_ranks(2, main)
    assert steps_in(location) == [1, 2] and stillframe.load(location)["w"].tolist() == [1] * 4


def test_a_shrink_counts_as_an_abort_only_with_that_flag():
    def main(rank):
        gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
        for flag in (dist.distributed_c10d.SHRINK_DEFAULT, dist.distributed_c10d.SHRINK_ABORT):
            with pytest.raises(RuntimeError, match="shrink"):  # Only NCCL carries it out.
                gloo.shrink([1], flag, None)
            assert bool(failed_collective()) == bool(flag)

    on_ranks(1, main)


def test_a_signal_to_one_rank_saves_the_same_step_on_all(location):
    def main(rank):
        job, heard = RankJob("ddp"), []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(rank))
        ckpt = stillframe.Checkpointer(location, job.state, every=1000)
        with pytest.raises(SystemExit) as ending, ckpt:
            for step in range(1, 50):
                job.train()
                if (step, rank) == (5, 2):
                    os.kill(os.getpid(), signal.SIGUSR1)
                ckpt.step(step)
        return ending.value.code, step, steps_in(location), heard

    assert on_ranks(3, main) == [(138, 6, [6], [2] * (rank == 2)) for rank in range(3)]


def test_one_ranks_divergence_marks_the_whole_snapshot(location):
    def main(rank):
        job = RankJob("fsdp")
        with stillframe.Checkpointer(location, job.state, every=1, keep=1) as ckpt:
            ckpt.step(1)
            job.model[0].weight.to_local().data[0, 0] += float("nan") if rank == 1 else 0
            ckpt.step(2)
            return ckpt.restore()

    assert on_ranks(2, main) == [1, 1]
    assert "on rank 1, 1 non-finite value, the first in model/0.weight" in (
        stillframe.snapshots(location)[1].problem
    )


def test_ranks_prune_as_one_and_leave_only_the_newest_verdict(location, serve):
    def main(rank, where):
        with stillframe.Checkpointer(where, {"w": torch.ones(9)}, every=1, keep=1) as ckpt:
            for step in range(1, 13):
                ckpt.step(step)
        return ckpt.stats()["committed"]

    for where in (location, serve().url(), [location / "a", location / "b"]):
        assert on_ranks(4, lambda rank, where=where: main(rank, where)) == [12] * 4
        assert steps_in(where) == [12]
    assert len(list(location.glob("step-*"))) == 4 * 2 + 2


def test_ranks_stay_in_step_after_a_failure_that_they_catch(location):
    def main(rank):
        failures, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
        state = {"w": torch.zeros(2**20)}
        with stillframe.Checkpointer(location, state, every=2, keep=3, timeout_seconds=20) as ckpt:
            for step in range(1, 11):
                if (rank, step) == (1, 4):
                    ckpt.wait()
                    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
                if (rank, step) == (1, 5):
                    time.sleep(0.5)
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                try:
                    # Rank 0 hears of the failure only at a step that is due.
                    ckpt.step(step)
                except stillframe.Error as error:
                    failures.append(str(error))
        return failures

    for failures in on_ranks(2, main):
        assert len(failures) == 1 and "cannot save step 4" in failures[0]
    assert steps_in(location) == [6, 8, 10]


def test_ranks_train_on_if_the_server_is_away_at_the_first_snapshot(serve, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    server = serve()

    def main(rank):
        with stillframe.Checkpointer(server.url(), {"w": torch.zeros(9)}) as ckpt:
            ckpt.restore()
            dist.barrier()
            rank or os.kill(server.process.pid, signal.SIGSTOP)
            taken = [ckpt.step(step) for step in (1, 2, 3)]
            rank or os.kill(server.process.pid, signal.SIGCONT)
            step = next(n for n in range(4, 9999) if time.sleep(0.01) or ckpt.step(n))
        return taken, step

    first, second = on_ranks(2, main)
    assert first == second == ([False] * 3, steps_in(server.url())[0])


class RowOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rows = weight.grad.square().sum(1)
            self.state[weight]["rows"] = rows + self.state[weight].get("rows", 0)


def test_optimizer_state_of_another_shape_is_sharded_again(location):
    def main(rank, steps):
        job = RankJob("fsdp")
        job.optim = RowOptimizer([job.model[0].weight])
        with stillframe.Checkpointer(location, {"optim": job.optim}) as ckpt:
            done = ckpt.restore()
            rows = job.train(steps).optim.state[job.model[0].weight]["rows"]
            ckpt.save(done + 1)
        job.train()
        return rows.full_tensor()

    assert_same(on_ranks(3, lambda rank: main(rank, 2))[0], on_ranks(2, lambda r: main(r, 0))[1])


def test_zeros_local_optimizer_and_its_groups_resume_in_its_place(location):
    def main(rank, first):
        job = RankJob("ddp", seed=first)
        job.optim = ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.AdamW, lr=first)
        state = {"model": job.model, "optim": job.optim.optim, "groups": job.optim.param_groups}
        with stillframe.Checkpointer(location, state) as ckpt:
            if not ckpt.restore():
                job.train(2)
                ckpt.save(2)
        return copy_of(job.train(2).model)

    assert_same(on_ranks(2, lambda rank: main(rank, 1)), on_ranks(2, lambda rank: main(rank, 2)))


def test_collectives_run_only_in_calls_and_never_on_the_jobs_own_group(location):
    def main(rank):
        threads, start = [], Team._start
        Team._start = lambda *given: threads.append(threading.get_ident()) or start(*given)
        before = dist.group.WORLD._get_sequence_number_for_group()
        with stillframe.Checkpointer(location, {"w": torch.zeros(2**20)}, every=1) as ckpt:
            for step in range(ckpt.restore() + 1, 6):
                ckpt.step(step)
            in_calls = len(threads)
        assert set(threads) == {threading.get_ident()} and len(threads) == in_calls
        assert dist.group.WORLD._get_sequence_number_for_group() == before

    on_ranks(2, main)
