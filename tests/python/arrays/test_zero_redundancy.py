"""ZeroRedundancyOptimizer as an entry of the state, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, copy_of
from replica_job import zero_job
from torch.distributed.optim import ZeroRedundancyOptimizer

import stillframe
from ranks import RankJob, on_ranks
from stillframe._core.reader import Reader


def gathered(optim):
    """The state of all parameters, as PyTorch gathers it."""
    optim.consolidate_state_dict()
    found = [optim.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    state = found[0]["state"]
    return {number: copy_of(state[number]) for number in sorted(state)}


def train(job, steps):
    for _ in range(steps):
        job.train()
        if "schedule" in job.state:
            job.state["schedule"].step()
    return copy_of(job.model), gathered(job.optim), job.optim.param_groups[0]["lr"]


def scheduled(seed, kind=torch.optim.AdamW, **zero):
    job = zero_job(kind, zero, seed=seed)
    job.state["schedule"] = torch.optim.lr_scheduler.CosineAnnealingLR(job.optim, 9)
    return job


def test_it_resumes_bit_for_bit_from_each_ranks_own_part(tmp_path):
    def main(rank):
        opened, contents = set(), Reader.contents
        Reader.contents = lambda reader, other: opened.add(other) or contents(reader, other)
        cases = {}, {"parameters_as_bucket_view": True}, {"kind": torch.optim.SGD, "momentum": 0.9}
        for number, case in enumerate(cases):
            job = scheduled(0, **case)
            with stillframe.Checkpointer(tmp_path / str(number), job.state, every=3) as ckpt:
                for step in range(1, 4):
                    job.train().state["schedule"].step()
                    ckpt.step(step)
            assert not job.optim._all_state_dicts
            expected, job = train(job, 3), scheduled(9, **case)
            with stillframe.Checkpointer(tmp_path / str(number), job.state) as ckpt:
                assert ckpt.restore() == 3
            assert_same(train(job, 3), expected)
        assert opened == {rank}

    on_ranks(3, main)


def test_its_state_follows_the_parameters_to_other_ranks_and_to_a_plain_optimizer(location):
    def main(rank, first=False):
        job = zero_job(seed=first, width=256)
        with stillframe.Checkpointer(location, job.state) as ckpt:
            if not ckpt.restore():
                job.train(2)
                ckpt.save(2)
        assert len(job.optim.optim.state) == len(job.optim.optim.param_groups[0]["params"])
        return gathered(job.optim)

    expected = on_ranks(3, lambda rank: main(rank, True))[0]
    once = 3 * sum(state["exp_avg"].nbytes for state in expected.values())
    assert once < stillframe.snapshots(location)[0].bytes < 1.02 * once
    for count in (2, 4):
        assert_same(on_ranks(count, main)[0], expected)
    job, loaded = RankJob("alone", width=256), stillframe.load(location)["optim"]
    assert list(loaded) == ["state", "param_groups"]
    assert_same(loaded["state"], expected)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        assert ckpt.restore() == 2
        assert_same(job.optim.state_dict()["state"], expected)
        ckpt.save(3)
    assert_same(on_ranks(2, main)[0], expected)


def test_a_group_that_training_added_and_a_rate_that_the_script_changed(location):
    def build(seed, rate=0.01):
        job = zero_job(seed=seed)
        job.optim = ZeroRedundancyOptimizer(job.model[:3].parameters(), torch.optim.AdamW, lr=rate)
        job.state["optim"] = job.optim
        return job

    def main(rank):
        job = build(0)
        with stillframe.Checkpointer(location, job.state) as ckpt:
            job.train().optim.add_param_group({"params": job.model[3:].parameters(), "eps": 0.1})
            job.train()
            ckpt.save(2)
        expected, job = train(job, 2), build(9)
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.restore()
        assert_same(train(job, 2), expected)
        job = build(9, rate=0.5)
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.restore()
        assert [group["lr"] for group in job.train().optim.optim.param_groups] == [0.5, 0.5]

    on_ranks(2, main)


def test_what_cannot_resume_is_refused_with_its_remedy(location):
    class Wrapper(torch.optim.SGD):
        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    def main(rank):
        overlapped = zero_job(zero={"overlap_with_ddp": True})
        with pytest.raises(stillframe.UsageError, match="Pass overlap_with_ddp=False"):
            stillframe.Checkpointer(location, overlapped.state)
        job = zero_job()
        wrapper = Wrapper(job.model.parameters())
        wrapper.inner = job.optim
        with pytest.raises(stillframe.UsageError, match=r"Put its \.inner in the state"):
            stillframe.Checkpointer(location, job.state | {"optim": wrapper})
        with stillframe.Checkpointer(location, job.state) as ckpt:
            job.train().optim.param_groups[0]["lr"] = 0.25
            ckpt.save(1)
        with (
            stillframe.Checkpointer(location, zero_job(torch.optim.Adam).state) as ckpt,
            pytest.raises(stillframe.MismatchError, match="Adam here, and AdamW in the snapshot"),
        ):
            ckpt.restore()
        job = zero_job()
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.restore(skip=["optim/state"])
        assert not job.optim.optim.state and job.optim.param_groups[0]["lr"] == 0.25

    on_ranks(2, main)
