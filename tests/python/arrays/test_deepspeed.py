"""A real DeepSpeed engine in a plain Checkpointer, on gloo ranks."""

import copy
import gc
import math
import random
import sys
from functools import partial

import pytest
import torch
from helpers import assert_same, stillframe_command
from safetensors.torch import load_file, save_file
from settings import LONG
from zero import (
    COMPILED_SETUPS,
    RARER_SETUPS,
    REORDERED,
    SETUPS,
    Net,
    ZeroJob,
    adamw,
    assert_resumes,
    assert_resumes_after_a_kill,
    config_of,
    job_of,
    needs_deepspeed,
    on_zero_ranks,
    train_in,
)

import stillframe
from stillframe._arrays.torch.flat_shards import FlatShard
from stillframe._arrays.torch.unfinished_step import forget_unfinished_step

pytestmark = needs_deepspeed


def test_the_boxes_of_a_range_hold_just_its_items_in_order():
    draw = random.Random(0)
    for _ in range(500):
        shape = tuple(draw.randint(1, 4) for _ in range(draw.randint(0, 4)))
        whole = torch.arange(math.prod(shape)).view(shape)
        start, end = sorted(draw.randint(0, whole.numel()) for _ in range(2))
        parts = FlatShard(shape, start, end, torch.arange(start - 3, end), 3).parts()
        assert len(parts) <= max(2 * len(shape) - 1, 1)
        assert torch.cat([part.flatten() for part, _ in parts]).tolist() == [*range(start, end)]
        for part, offset in parts if start < end else ():
            box = tuple(slice(at, at + size) for at, size in zip(offset, part.shape, strict=True))
            assert torch.equal(part, whole[box])


def test_each_stage_and_precision_resumes_bit_for_bit(tmp_path):
    def main(rank):
        for name, config in (SETUPS | (RARER_SETUPS if LONG else {})).items():
            *_, (_, _, skipped), _, _ = assert_resumes(tmp_path / name, config)
            assert name in RARER_SETUPS or (0 < skipped < 13) == ("fp16" in name), name

    on_zero_ranks(2, main)


@pytest.mark.skipif(not LONG, reason="DeepSpeed takes a minute to compile its Adam")
def test_deepspeeds_own_adam_on_the_host_resumes_bit_for_bit(tmp_path):
    def main(rank):
        for name, config in COMPILED_SETUPS.items():
            assert_resumes(tmp_path / name, config)

    on_zero_ranks(1, main)


@pytest.mark.parametrize("stage", [2, 3] if LONG else [3])
def test_a_killed_loop_ends_on_the_same_bits(location, stage):
    assert_resumes_after_a_kill(location, config_of(stage))


def test_other_ranks_and_stages_get_the_same_state_and_so_do_load_and_export(tmp_path):
    def save(rank):
        jobs = {s: train_in(tmp_path / f"{s}", job_of(config_of(s)), 3) for s in (2, 3)}
        # DeepSpeed links only the first group's moments to their parameters as it trains.
        jobs[2].optim._relink_hp_params_optimizer_state()
        return {stage: (job.weights(), job.optimizer_state()) for stage, job in jobs.items()}

    saved = on_zero_ranks(2, save)[0]

    def resume(rank):
        for before, now in ((2, 3), (3, 2), (3, 3)):
            job = job_of(config_of(now, gradient_accumulation_steps=4), 7)
            with stillframe.Checkpointer(tmp_path / f"{before}", job.state) as ckpt:
                assert ckpt.restore() == 3
            assert_same((job.weights(), job.optimizer_state()), saved[before])
            inner = job.train().engine.optimizer.optimizer
            assert {int(state["step"]) for state in inner.state.values()} == {4}
            assert job.engine.global_steps == 4

    for ranks in (1, 3) if LONG else (3,):
        on_zero_ranks(ranks, resume)
    for stage, (weights, state) in saved.items():
        location, file = tmp_path / f"{stage}", tmp_path / "out.safetensors"
        loaded = stillframe.load(location)
        assert_same(dict(loaded["model"]), weights)
        found = {"masters": loaded["model.optimizer"]["masters"]}
        found |= loaded["model.optimizer"]["moments"]
        torch.testing.assert_close(found, state, rtol=0, atol=0)
        stillframe_command("export", location, file)
        untied = {name: value for name, value in weights.items() if name != "head.weight"}
        torch.testing.assert_close(load_file(file), untied, rtol=0, atol=0)
        stillframe_command("export", location, file, "--key", "model.optimizer/masters")
        torch.testing.assert_close(load_file(file), state["masters"], rtol=0, atol=0)

        plain = Net().bfloat16()
        state = {"model": plain, "model.optimizer": adamw(list(plain.parameters()))}
        with stillframe.Checkpointer(tmp_path / f"plain-{stage}", state) as ckpt:
            with pytest.raises(stillframe.MismatchError, match="DeepSpeed's master weights in"):
                ckpt.start_from(location)
            ckpt.start_from(location, keys=["model"])
        assert_same(dict(plain.state_dict()), weights)


def test_master_weights_follow_weights_that_are_restored_without_them(tmp_path):
    torch.manual_seed(3)
    weights = dict(Net().bfloat16().state_dict())
    save_file({n: t for n, t in weights.items() if n != "head.weight"}, tmp_path / "w.safetensors")
    stillframe_command("import", tmp_path / "w.safetensors", tmp_path / "imported", "--step", 0)

    def assert_masters_are(job, expected):
        for name, master in job.optimizer_state(())["masters"].items():
            assert_same(master, expected[name].float(), name)

    def main(rank):
        for stage in (2, 3):
            job, location = job_of(config_of(stage)), tmp_path / f"{stage}"
            with stillframe.Checkpointer(location, job.state) as ckpt:
                assert ckpt.start_from(tmp_path / "imported", keys=["model"]) == 0
            assert_same(job.weights(), weights)
            assert_masters_are(job, weights)
            trained = train_in(location, job, 2).weights()
            masters = job.optimizer_state(())["masters"]

            job = job_of(config_of(stage), 7)
            own = job.weights()
            with stillframe.Checkpointer(location, job.state) as ckpt:
                ckpt.restore(skip=["model/back"])
                assert_masters_are(job, masters | {n: own[n] for n in own if "back" in n})
                ckpt.restore(skip=["model.optimizer"])
                assert_masters_are(job, trained)

    on_zero_ranks(2, main)


class Blockwise(torch.optim.SGD):
    """Like an 8-bit optimizer, it has state that belongs to no single item."""

    def step(self):
        for master in (p for group in self.param_groups for p in group["params"]):
            scales = self.state[master].setdefault("scales", torch.ones(3))
            master.grad.mul_(scales.lerp_(master.grad.std(), 0.5).mean())
        super().step()


def test_state_that_cannot_be_divided_resumes_only_as_it_was_laid_out(tmp_path):
    build = partial(ZeroJob, optimizer=partial(Blockwise, lr=0.1, momentum=0.9))

    def save(rank):
        assert_resumes(tmp_path / "run", config_of(2), build)
        ckpt = stillframe.Checkpointer(tmp_path / "run", build(config_of(2, zero=REORDERED)).state)
        with pytest.raises(stillframe.MismatchError, match="fits only the ranks and the"), ckpt:
            ckpt.restore()

    def resume(rank):
        with stillframe.Checkpointer(tmp_path / "run", build(config_of(2)).state) as ckpt:
            with pytest.raises(stillframe.MismatchError, match=r"skip=\['model.optimizer'\]"):
                ckpt.restore()
            assert ckpt.restore(skip=["model.optimizer"]) == 13

    on_zero_ranks(2, save)
    on_zero_ranks(1, resume)


def test_a_script_may_name_the_engines_parts_and_change_their_options(location):
    config = config_of(2)
    del config["scheduler"]

    def build(config, seed, lr=0.01):
        job = ZeroJob(config, seed, partial(adamw, lr=lr))
        job.state |= {"optim": job.optim, "client": job.client}
        return job

    def main(rank):
        assert_resumes(location, config, build)
        assert "masters" in stillframe.load(location)["optim"]
        assert train_in(location, build(config, 0, lr=0.5), 0).engine.get_lr() == [0.5, 0.5]

    on_zero_ranks(1, main)


def test_a_resumed_loop_may_repeat_its_step_between_two_batches(location):
    def main(rank):
        train_in(location, job_of(config_of(2)), 1)
        job = job_of(config_of(2))
        with stillframe.Checkpointer(location, job.state) as ckpt:
            ckpt.restore()
            for _ in range(4):
                job.take_batch()
                ckpt.step(job.engine.global_steps)

    on_zero_ranks(1, main)
    assert stillframe.snapshots(location)[-1].step == 3


def test_what_would_not_resume_is_refused(tmp_path):
    def refused(why):
        return pytest.raises(stillframe.UsageError, match=why)

    def main(rank):
        model = Net()
        early = stillframe.Checkpointer(tmp_path / "early", {"model": model})
        optim = adamw(list(model.parameters()))
        initialize = sys.modules["deepspeed"].initialize
        engine, wrapper, *_ = initialize(model=model, optimizer=optim, config=config_of(3))
        with refused("has taken it over"), early:
            early.step(1)
        for thing in ([{"net": engine}], torch.nn.Sequential(engine), wrapper, model, optim):
            with refused("only through its engine"):
                stillframe.Checkpointer(tmp_path / "run", {"thing": thing})
        with refused("only a shard"):
            stillframe.save(model, tmp_path / "run")
        with refused("Rename that entry"):
            stillframe.Checkpointer(tmp_path / "run", {"m": engine, "m.optimizer": {}})
        del engine, wrapper
        gc.collect()

        job = job_of(config_of(2))
        with stillframe.Checkpointer(tmp_path / "run", job.state) as ckpt:
            ckpt.save(0).wait()
            job.take_batch()
            with refused("between two batches"):
                ckpt.restore()
            with refused("cannot go on between two batches"):
                forget_unfinished_step([job.engine])
        by_hand = job_of(config_of(2))
        by_hand.engine.set_gradient_accumulation_boundary(False)
        for state in (job.state, by_hand.state):
            ckpt = stillframe.Checkpointer(tmp_path / "other", state)
            with refused("only after the last batch"), ckpt:
                ckpt.step(1)

        curriculum = {"curriculum_learning": {"enabled": True, "curriculum_metrics": {}}}
        for section in ({"enabled": True}, {"data_sampling": curriculum}):
            job = job_of(config_of(2, data_efficiency=section))
            with refused("uses data_efficiency.*save_checkpoint"):
                stillframe.Checkpointer(tmp_path / "run", job.state)

        job = job_of(config_of(3))
        job.model.frozen.weight.ds_tensor.ds_quant_scale = torch.ones(1)  # Its kernel needs a GPU.
        with refused("uses zero_quantized_nontrainable_weights"):
            stillframe.Checkpointer(tmp_path / "run", job.state)

    on_zero_ranks(1, main)


def test_an_empty_copy_of_a_partitioned_model_is_refused(location):
    class Average:
        def __init__(self, model):
            self.shadows = [parameter.detach().clone() for parameter in model.parameters()]

        def state_dict(self):
            return {"shadows": self.shadows}

        def load_state_dict(self, saved):
            self.shadows = saved["shadows"]

    def main(rank):
        with sys.modules["deepspeed"].zero.Init(config_dict_or_path=config_of(3)):
            model = Net()
        for ema in (copy.deepcopy(model), copy.deepcopy(model.state_dict()), Average(model)):
            with pytest.raises(stillframe.UsageError, match=r"ema .* its weights are empty"):
                stillframe.Checkpointer(location, {"model": model, "ema": ema})
            with pytest.raises(stillframe.UsageError, match="its weights are empty"):
                stillframe.save({"ema": ema}, location)
        whole = Net()
        whole.device_finder = torch.nn.Parameter(torch.empty(0))
        with stillframe.Checkpointer(location, {"model": model, "ema": whole}) as ckpt:
            ckpt.save(1)

    on_zero_ranks(1, main)
