"""What the script says at a restart, in the cases that only some of the stacks can express."""

import argparse
import dataclasses
import random
from functools import partial

import lightning as L
import pytest
import stacks
import torch
import torchmetrics
from helpers import Job, assert_same, copy_of, steps_in
from omegaconf import OmegaConf
from pages import examples
from stacks import STEPS, Crash, Script, adam, start
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler as schedules

import stillframe
import stillframe.transformers
from ranks import RankJob, on_ranks

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_heap")]


def run(location, state, work=None, step=1, **restoring):
    with stillframe.Checkpointer(location, state) as ckpt:
        ckpt.restore(**restoring)
        if work:
            work()
            ckpt.save(step)


def halving(optim):
    return schedules.ExponentialLR(optim, 0.5)


def scheduled(kind=halving, **options):
    job = Job(**options)
    job.sched = job.state["sched"] = kind(job.optim)
    return job


def train(job, steps=3):
    for _ in range(steps):
        job.train().sched.step()


def lr_of(job):
    return job.optim.param_groups[0]["lr"]


# ---- The record of the start ----


def test_a_second_checkpointer_for_trained_objects_keeps_the_first_record(location, caplog):
    job = Job()
    for step in (1, 2):
        run(location, job.state, lambda: job.optim.param_groups[0].update(lr=0.25), step)
    run(location, (job := Job()).state)
    assert lr_of(job) == 0.25
    assert not caplog.text


def test_a_checkpointer_that_is_made_in_mid_run_does_not_take_training_for_the_script(location):
    train(job := scheduled())
    job.model[0].requires_grad_(False)
    run(location, job.state, lambda: None)
    run(location, (same := scheduled()).state)
    assert (lr_of(same), same.model[0].weight.requires_grad) == (0.01 / 8, False)
    run(location, (changed := scheduled(lr=0.08)).state)
    assert (lr_of(changed), changed.sched.last_epoch) == (0.01, 3)


def test_a_snapshot_without_the_record_wins(location):
    stillframe.save(Job().train().state, location, 1)
    job = Job(lr=0.5)
    job.model[0].requires_grad_(False)
    run(location, job.state)
    assert (lr_of(job), job.model[0].weight.requires_grad) == (0.01, False)


def test_a_rollback_undoes_what_training_changed_since_and_keeps_the_scripts_change(location):
    def build(lr):
        job = Job()
        job.optim = job.state["optim"] = torch.optim.Adam(job.model[3].parameters(), lr)
        return job

    run(location, (first := build(0.01)).state, first.train)
    job = build(0.5)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        ckpt.restore()
        job.optim.add_param_group({"params": job.model[0].parameters()})
        job.model[1].requires_grad_(False).eval()
        prune.l1_unstructured(job.model[3], "weight", 0.5)
        ckpt.save(2)
        ckpt.restore(1)
    assert [group["lr"] for group in job.optim.param_groups] == [0.5]
    assert job.model[1].weight.requires_grad and job.model[1].training
    assert_same(dict(copy_of(job.model)), dict(copy_of(first.model)))


def test_what_follows_the_last_step_is_not_stored_with_it(location):
    job = Job()
    metric = job.state["metric"] = torchmetrics.SumMetric()
    with stillframe.Checkpointer(location, job.state, every=100) as ckpt:
        ckpt.restore()
        job.model[1].eval()
        metric.update(2.0)
        ckpt.step(1)
        job.model.eval().requires_grad_(False)
        metric.update(5.0)
    assert not job.model[0].weight.requires_grad and metric.compute() == 7
    job = Job()
    run(location, job.state | {"metric": (metric := torchmetrics.SumMetric())})
    assert [layer.training for layer in job.model] == [True, False, True, True]
    assert all(parameter.requires_grad for parameter in job.model.parameters())
    assert metric.compute() == 2


def test_a_save_during_an_evaluation_does_not_resume_in_eval_mode(location):
    run(location, (job := Job()).state, job.model.eval)
    run(location, (job := Job()).state)
    assert all(layer.training for layer in job.model.modules())


def test_a_bare_parameter_is_frozen_again_unless_the_script_says_otherwise(location):
    def build(trained=True):
        return {"a": nn.Parameter(torch.ones(2)), "b": nn.Parameter(torch.ones(2), trained)}

    run(location, state := build(False), lambda: state["a"].requires_grad_(False))
    run(location, state := build())
    assert (state["a"].requires_grad, state["b"].requires_grad) == (False, True)


def test_a_collection_of_metrics_that_share_their_state(location):
    def build():
        kinds = (torchmetrics.Precision, torchmetrics.Recall)
        return torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds])

    def update(metrics, seed):
        generator = torch.Generator().manual_seed(seed)
        metrics.update(*torch.randint(3, (2, 20), generator=generator))

    run(location, {"metrics": (old := build())}, lambda: [update(old, seed) for seed in (0, 1)])
    run(location, {"metrics": (new := build())})
    update(old, 2), update(new, 2)
    assert_same(new.compute(), old.compute())
    assert new["MulticlassRecall"].tp.sum() == old["MulticlassRecall"].tp.sum()


def test_pruning_that_the_script_has_added_is_refused(location):
    run(location, (job := Job()).state, job.train)
    prune.l1_unstructured((job := Job()).model[0], "weight", 0.5)
    with pytest.raises(stillframe.MismatchError, match=r"0\.weight is pruned here, and not in"):
        run(location, job.state)


def test_a_plateau_takes_new_patience_and_refuses_a_new_lr_once_it_has_lowered_it(location):
    def build(patience=0, **options):
        return scheduled(partial(schedules.ReduceLROnPlateau, patience=patience), **options)

    run(location, (job := build()).state, lambda: [job.sched.step(1.0) for _ in range(2)])
    run(location, (job := build(5)).state)
    assert (job.sched.patience, job.sched.best, lr_of(job)) == (5, 1.0, 0.001)
    untouched = copy_of((job := build(lr=0.5, seed=1)).model)
    with pytest.raises(stillframe.MismatchError, match=r"skip=\['optim/param_groups/0/lr'\]"):
        run(location, job.state)
    assert_same(copy_of(job.model), untouched)
    run(location, job.state, skip=["optim/param_groups/0/lr"])
    assert (lr_of(job), job.sched.best) == (0.5, 1.0)


def test_a_scheduler_that_the_script_has_dropped_no_longer_sets_the_lr(location):
    run(location, (job := scheduled()).state, lambda: train(job))
    run(location, (job := Job()).state)
    assert lr_of(job) == 0.01


def test_the_function_of_a_schedule_is_not_called_unless_it_has_changed(location):
    calls = []

    def build(settings):
        calls.clear()

        def factor(step):
            calls.append(step)
            return settings.floor + 1 / (1 + step)

        return scheduled(lambda optim: schedules.LambdaLR(optim, factor))

    run(location, (job := build(argparse.Namespace(floor=0, name="a"))).state, lambda: train(job))
    job = build(argparse.Namespace(floor=0, name="b"))
    run(location, job.state)
    assert calls == [0]
    run(location, (job := build(argparse.Namespace(floor=1))).state)
    assert lr_of(job) == 0.0125


@dataclasses.dataclass
class RunConfig:
    lr: float
    phase: int


@pytest.mark.parametrize(
    "kind", [lambda **given: OmegaConf.create(given), argparse.Namespace, RunConfig]
)
def test_a_config_in_the_state_keeps_an_override(location, caplog, kind):
    run(location, {"cfg": (cfg := kind(lr=1, phase=0))}, lambda: setattr(cfg, "phase", 2))
    run(location, {"cfg": (cfg := kind(lr=5, phase=0))})
    assert (cfg.lr, cfg.phase) == (5, 2)
    assert "changed cfg/lr from 1 to 5" in caplog.text
    with pytest.raises(stillframe.MismatchError, match="cfg/phase from 0 to 1, and training has"):
        run(location, {"cfg": kind(lr=1, phase=1)})


def test_a_dict_follows_the_script_only_if_it_is_named_as_a_config(location):
    run(
        location,
        {"config": {"lr": 1, "w": [torch.ones(1)]}, "progress": {"began": 1}},
        lambda: None,
    )
    run(location, state := {"config": {"lr": 2, "w": [torch.zeros(1)]}, "progress": {"began": 2}})
    assert state == {"config": {"lr": 2, "w": [1]}, "progress": {"began": 1}}


def test_a_scaler_keeps_its_scale_and_takes_new_options(location):
    run(location, {"scaler": torch.amp.GradScaler("cpu", 4.0)}, lambda: None)
    run(location, {"scaler": (scaler := torch.amp.GradScaler("cpu", growth_interval=7))})
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (4.0, 7)


def test_a_scheduler_that_is_written_by_hand_takes_a_new_setting(location):
    class Warm:
        def __init__(self, optimizer, peak):
            self.optimizer, self.peak, self.count = optimizer, peak, 0

        def step(self):
            self.count += 1

        def state_dict(self):
            return {"peak": self.peak, "count": self.count}

        def load_state_dict(self, state):
            vars(self).update(state)

    run(location, (job := scheduled(partial(Warm, peak=1))).state, lambda: train(job))
    run(location, (job := scheduled(partial(Warm, peak=2))).state)
    assert job.sched.state_dict() == {"peak": 2, "count": 3}


def test_a_rate_of_dropout_is_merged_like_an_option(location):
    def build(p):
        return {"model": nn.Sequential(nn.Dropout(p), nn.Dropout(0.5))}

    run(location, state := build(0.1), lambda: setattr(state["model"][1], "p", 0.25))
    run(location, state := build(0.2))
    assert [layer.p for layer in state["model"]] == [0.2, 0.25]
    (state := build(0.1))["model"][1].p = 0.75
    with pytest.raises(stillframe.MismatchError, match=r"model/1\.p from 0.5 to 0.75, and train"):
        run(location, state)


# ---- What training has added ----


def test_an_entry_that_training_added_comes_back_or_is_refused(location):
    def add():
        state.update(best={"loss": torch.ones(2)}, ema=nn.Linear(1, 1))

    run(location, state := Job().state | {"best": None}, add)
    with pytest.raises(stillframe.MismatchError, match=r"added ema .* Put it in the state before"):
        run(location, Job().state)
    run(location, {"model": Job().model})
    run(location, found := Job().state | {"ema": nn.Linear(1, 1)})
    assert_same(copy_of([found["best"], found["ema"]]), copy_of([state["best"], state["ema"]]))


@pytest.mark.parametrize("placeholder", [None, torch.zeros(0)])
def test_a_buffer_that_training_has_filled_comes_back(location, placeholder):
    def build():
        (model := nn.Module()).register_buffer("queue", placeholder)
        return model

    run(location, {"model": (old := build())}, lambda: setattr(old, "queue", torch.rand(3)))
    run(location, {"model": (new := build())})
    assert_same(new.queue, old.queue)


def test_the_wrappers_of_metrics_keep_their_history(location):
    def build():
        wrappers, mean = torchmetrics.wrappers, torchmetrics.MeanMetric
        tracker = wrappers.MetricTracker(mean(), maximize=True)
        return {"tracker": tracker, "range": wrappers.MinMaxMetric(mean())}

    def update(metrics, *values):
        for value in values:
            metrics["tracker"].increment()
            for metric in metrics.values():
                metric.update(value)
                metric.compute()
        return metrics["tracker"].compute_all(), metrics["range"].compute()

    run(location, old := build(), lambda: update(old, 9.0, 1.0))
    run(location, new := build())
    assert_same(update(new, 2.0), update(old, 2.0))


# ---- skip ----


def paths_in(tree, above=""):
    for key, value in tree.items() if isinstance(tree, dict) else ():
        yield f"{above}{key}"
        yield from paths_in(value, f"{above}{key}/")


def test_skip_takes_every_path_that_load_takes_and_leaves_just_that(location):
    def build(seed, steps):
        train(job := scheduled(stacks.constant, seed=seed, lr=seed + 1.0), steps)
        return job.state | {"counts": {"seen": {"a": steps, steps: 0}}}

    stillframe.save(build(0, 3) | {"gone": {"x": 1}}, location, 1)
    saved = stillframe.load(location)
    for path in paths_in(saved):
        assert stillframe.load(location, keys=[path])
        before = copy_of(state := build(1, 2))
        run(location, state, skip=[path])
        after = copy_of(state)
        for leaf in set(paths_in(before)) & set(paths_in(saved)):
            found, *sides = (at(tree, leaf) for tree in (after, before, saved))
            if not isinstance(found, dict):
                assert_same(found, sides[not f"{leaf}/".startswith(f"{path}/")], f"{path}: {leaf}")


def at(tree, path):
    for word in path.split("/"):
        tree = tree[int(word) if word.isdecimal() else word]
    return tree


def test_an_optimizer_that_is_skipped_joins_the_schedule_where_that_is(location):
    run(location, (job := scheduled()).state, lambda: train(job))
    run(location, (job := scheduled(optimizer=torch.optim.SGD, lr=0.5)).state, skip=["optim"])
    assert (lr_of(job), job.sched.last_epoch) == (0.5 / 8, 3)


def test_skipping_an_optimizers_state_starts_its_moments_anew(location):
    run(location, (job := scheduled()).state, lambda: train(job))
    run(location, (job := scheduled()).state, skip=["optim/state"])
    assert not job.optim.state and lr_of(job) == 0.01 / 8
    with pytest.raises(stillframe.UsageError, match="did you mean 'optim/state'"):
        run(location, job.state, skip=["optim/stat"])


# ---- Starting from another run ----


def test_the_docs_recipe_starts_from_pretrained_weights_or_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (recipe,) = (block for block in examples("exchange") if "start_from" in block)
    with pytest.raises(stillframe.NotFoundError, match=r"nothing to start from.*pretrained"):
        exec(recipe, vars(Job(1)))
    assert not (tmp_path / "checkpoints/pretrained").exists()
    stillframe.save({"model": (pretrained := Job().train()).model}, "checkpoints/pretrained", 7)
    exec(recipe, scope := vars(Job(1)))
    assert scope["done"] == 0 and not scope["ckpt"].resumed
    assert_same(copy_of(scope["model"]), copy_of(pretrained.model))


def test_a_start_that_failed_saves_nothing(location, tmp_path):
    with stillframe.Checkpointer(location, Job().state) as ckpt:
        with pytest.raises(stillframe.UsageError, match="did you mean 'model'"):
            ckpt.start_from(tmp_path / "other", keys=["modle"])
        with pytest.raises(stillframe.NotFoundError):
            ckpt.start_from(tmp_path / "other")
        with pytest.raises(stillframe.UsageError, match="is not saved"):
            ckpt.save(1)


def test_named_entries_bring_their_values_and_leave_the_rest_to_the_script(location, tmp_path):
    source = scheduled()
    run(tmp_path / "source", source.state, lambda: (train(source), source.model[0].eval()), 3)
    job = scheduled(seed=1, lr=0.5)
    with stillframe.Checkpointer(location, job.state) as ckpt:
        numbers = random.getstate(), torch.get_rng_state()
        assert ckpt.start_from(tmp_path / "source", keys=["model", "optim"]) == 0
        assert_same((random.getstate(), torch.get_rng_state()), numbers)
    assert_same(job.optim.state_dict()["state"], source.optim.state_dict()["state"])
    assert (lr_of(job), job.sched.last_epoch, job.model[0].training) == (0.5, 0, True)


def test_ranks_branch_together_and_fail_together(tmp_path):
    def main(rank):
        job = RankJob("fsdp")
        run(tmp_path / "trunk", job.state, lambda: job.train(2), 2)
        branch = RankJob("fsdp", seed=5)
        with stillframe.Checkpointer(tmp_path / "branch", branch.state) as ckpt:
            with pytest.raises(stillframe.NotFoundError, match="nothing to start from"):
                ckpt.start_from(tmp_path / ("trunk" if rank == 0 else "elsewhere"))
            assert ckpt.start_from(tmp_path / "trunk") == 2
            ckpt.save(3)
        assert_same(branch.own(), job.own())

    on_ranks(2, main)
    assert steps_in(tmp_path / "branch") == [3]


# ---- The frameworks' own arguments ----


def trainer_start(location, argument, crash_after=None, script=None, **options):
    """The first step that it makes."""
    script = script or Script()
    script.build(crash_after)
    trainer = stacks.make_trainer(location, script)
    if options.pop("attached", True):
        stillframe.transformers.attach(trainer, location, **options)
    try:
        trainer.train(resume_from_checkpoint=argument)
    except Crash:
        assert crash_after is not None
    return min(script.options)


def test_trainers_argument_means_the_newest_snapshot_or_is_refused(location, monkeypatch):
    monkeypatch.chdir(location.parent)
    trainer_start(location, None, 2, attached=False)
    first, second = (f"run-output/checkpoint-{step}" for step in (1, 2))
    assert trainer_start(location, first, 2) == 2
    for other in (second, False, "no/such/folder"):
        with pytest.raises(stillframe.MismatchError, match=r"began with '.*-1'.*fresh=True"):
            trainer_start(location, other)
    for step, same in enumerate([True, None, f"{location.parent}/{first}/", f"./{first}"], 3):
        assert trainer_start(location, same, step) == step
    assert trainer_start(location, second, 4, fresh=True) == 3
    assert trainer_start(location, second, 5) == 5
    assert trainer_start(location, False, 1, fresh=True) == 1
    assert trainer_start(location, False) == 2


def test_a_run_that_began_from_trainers_checkpoint_still_follows_the_script(location):
    trainer_start(location, None, 2, attached=False)
    trainer_start(location, f"{location}-output/checkpoint-2", 3)
    script = Script(partial(adam, weight_decay=0.5))
    trainer_start(location, None, script=script)
    assert script.options[STEPS][0]["weight_decay"] == 0.5


def test_lightning_refuses_another_file_than_the_run_began_with(location, tmp_path):
    own = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    start("lightning", tmp_path / "first", Script(), 5, callbacks=[own])
    start("lightning", location, Script(), 3, ckpt_path=tmp_path / "step=2.ckpt")
    with pytest.raises(stillframe.MismatchError, match=r"ckpt_path is .*step=4.*fresh=True"):
        start("lightning", location, Script(), ckpt_path=tmp_path / "step=4.ckpt")
    assert (
        min(start("lightning", location, Script(), ckpt_path=tmp_path / "step=2.ckpt").options) == 4
    )
