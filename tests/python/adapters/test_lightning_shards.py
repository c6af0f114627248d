"""Lightning's ModelParallelStrategy on real ranks: FSDP2, HSDP, and tensor parallelism."""

import logging
from functools import partial

import lightning as L
import pytest
import torch
from finetuning import KILLED, die_once_durable, forked
from helpers import assert_same, stillframe_command
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from settings import LONG
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import stillframe
from stillframe._binding.table import STABLE, TRAINED
from stillframe.lightning import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.skipif(not LONG, reason="it takes seconds; set STILLFRAME_TEST_LONG=1")

ROWS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


def network(width=4):
    """The last layer's shards are uneven."""
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4), nn.Dropout(0.2), nn.Linear(4, 3))


def whole(state):
    return {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
        for name, value in state.items()
    }


class Model(L.LightningModule):
    """It learns from a frozen reference model. Each rank has four batches an epoch."""

    def __init__(self, kind="fsdp"):
        super().__init__()
        self.kind, self.net, self.reference = kind, network(), network().requires_grad_(False)
        self.is_sharded, self.trained = False, []

    def shard(self, layers):
        mesh = self.device_mesh["data_parallel"]
        if self.kind == "hsdp":
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        if self.kind == "tp":
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            parallelize_module(layers, self.device_mesh["tensor_parallel"], plan)
        fully_shard(layers[0], mesh=mesh)
        return fully_shard(layers, mesh=mesh)

    def configure_model(self):
        if not self.is_sharded and isinstance(self.trainer.strategy, ModelParallelStrategy):
            self.net, self.reference = self.shard(self.net), self.shard(self.reference)
            self.is_sharded = True

    def train_dataloader(self):
        replicas = self.trainer.distributed_sampler_kwargs["num_replicas"]
        return DataLoader(ROWS[: 8 * replicas], 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(ROWS[:8], 2)

    def training_step(self, batch):
        self.trained.append(self.global_step)
        return (self.net(batch) - self.reference(batch)).square().mean()

    def validation_step(self, batch):
        self.net(batch)
        self.log("distance", abs(self.global_step - 1.0))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Average(L.Callback):
    """An EMA that is sharded as the model is."""

    def on_fit_start(self, trainer, module):
        self.weights = [p.detach().clone() for p in module.net.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        for ours, theirs in zip(self.weights, module.net.state_dict().values(), strict=True):
            ours.lerp_(theirs, 0.1)

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class Forked(LightningEnvironment):
    creates_processes_externally = True


def trainer_with(*callbacks, kind="fsdp", **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ranks, split = torch.distributed.get_world_size(), 2 if kind == "tp" else 1
    defaults = {"strategy": ModelParallelStrategy(ranks // split, split), "max_epochs": 3}
    return L.Trainer(
        accelerator="cpu",
        devices=ranks,
        plugins=[Forked()],
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(c, (Checkpoint, ModelCheckpoint)) for c in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )


def outcome(trainer, module):
    found = whole(module.state_dict())
    for number, state in trainer.optimizers[0].state_dict()["state"].items():
        found |= whole({f"{number}/{name}": state[name] for name in sorted(state)})
    for average in (each for each in trainer.callbacks if isinstance(each, Average)):
        found |= whole(dict(enumerate(average.weights)))
    return found


def fit(*callbacks, kind="fsdp", model=Model, seed=0, path=None, **options):
    """All that it ends on, as whole tensors, and the first step that it trained."""
    torch.manual_seed(seed)
    trainer, module = trainer_with(Average(), *callbacks, kind=kind, **options), model(kind)
    trainer.fit(module, ckpt_path=path)
    return outcome(trainer, module), min(module.trained, default=None)


def weights_in(found):
    return {name: found[name] for name in Model().state_dict()}


class Kill(L.Callback):
    def __init__(self, location, step):
        self.location, self.step = location, step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            die_once_durable(self.location, self.step)


@pytest.mark.parametrize(
    ("kind", "ranks"), [("fsdp", 2), ("hsdp", 4), pytest.param("tp", 4, marks=long)]
)
def test_ranks_that_are_killed_end_on_the_same_bits_and_give_whole_weights(location, kind, ranks):
    def killed():
        fit(Checkpoint(location, every=1), Kill(location, 6), kind=kind)

    def resumed():
        return fit(Checkpoint(location, every=1), kind=kind, seed=1), fit(kind=kind)[0]

    assert forked(killed, ranks) == KILLED
    (found, first), expected = forked(resumed, ranks)
    assert first == 6
    assert_same(found, expected)

    weights = weights_in(expected)
    assert_same(whole(stillframe.load(location)["state_dict"]), weights)
    file = location.with_name("weights.safetensors")
    stillframe_command("export", location, file, "--key", "state_dict")
    assert_same(dict(sorted(load_file(file).items())), dict(sorted(weights.items())))


def test_a_snapshot_gathers_nothing_and_may_copy_the_shards_beside_training(location):
    def job():
        def describe(self, encoder, *others):
            with CommDebugMode() as collectives:
                state = method(self, encoder, *others)
            assert not collectives.get_total_counts()
            for name, (_, shape, _, _, flags, _) in zip(
                encoder.names, encoder.layouts, strict=True
            ):
                # Off a GPU, a parameter keeps only the other of its two flags.
                seen[name] = (
                    tuple(shape),
                    bool(flags & TRAINED and encoder.parameter_flags & STABLE),
                )
            return state

        seen, method = {}, stillframe.Checkpointer._describe
        stillframe.Checkpointer._describe = describe
        fit(Checkpoint(location, every=2), max_epochs=1)
        return seen

    seen = forked(job, 2)
    for name in ("state_dict/net.0.weight", "optimizer_states/0/state/0/exp_avg"):
        assert seen[name] == ((2, 4), True)


def test_the_best_snapshot_is_evaluated_and_resumes_between_optimizer_steps(location):
    """It comes after the third batch, whose validation has left the parameters unsharded."""
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3}
    saving = partial(Checkpoint, location, monitor="distance", every=1)

    def job():
        expected, _ = fit(saving(), **options)
        best = whole(stillframe.load(location, tag="best")["state_dict"])
        trainer, module = trainer_with(saving()), Model()
        for path, weights in (("best", best), ("last", weights_in(expected))):
            trainer.validate(module, ckpt_path=path, verbose=False)
            assert_same(whole(module.state_dict()), weights)
        assert_same(fit(saving(), seed=1, path="best", **options), (expected, 1))

    assert forked(job, 2) is None


def test_gradients_that_fsdp_keeps_to_itself_are_not_left_out_in_silence(location, caplog):
    class Unsynced(Model):
        def on_train_batch_start(self, batch, index):
            self.net.set_requires_gradient_sync(index % 2 == 1)

    def job():
        options = {"accumulate_grad_batches": 2, "max_epochs": 1, "model": Unsynced}
        saving = partial(Checkpoint, location, monitor="distance", every=1, fresh=True)
        fit(saving(), val_check_interval=2, **options)
        assert "exactly" not in caplog.text
        fit(saving(), val_check_interval=3, **options)
        assert "Make val_check_interval a multiple" in caplog.text

    assert forked(job, 2) is None


class Compact(Model):
    """Its hooks leave the reference model out, and keep a teacher that is no submodule."""

    def configure_model(self):
        super().configure_model()
        self.teachers = [self.shard(network(width=6))]

    def on_train_batch_end(self, *_):
        self.teachers[0].state_dict()["0.weight"].add_(1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["teacher"] = self.teachers[0].state_dict()
        checkpoint["aside"] = checkpoint["state_dict"].pop("net.0.weight")
        for name in self.reference.state_dict():
            del checkpoint["state_dict"][f"reference.{name}"]

    def on_load_checkpoint(self, checkpoint):
        self.teachers[0].load_state_dict(checkpoint["teacher"])
        checkpoint["state_dict"] |= self.reference.state_dict(prefix="reference.")
        checkpoint["state_dict"]["net.0.weight"] = checkpoint["aside"]


def test_hooks_may_rewrite_the_weights_and_add_sharded_ones(tmp_path):
    def job():
        expected, _ = fit(Checkpoint(tmp_path / "whole"), model=Compact)
        fit(Checkpoint(tmp_path / "run"), model=Compact, max_steps=5)
        assert_same(fit(Checkpoint(tmp_path / "run"), model=Compact), (expected, 5))

    assert forked(job, 2) is None
    found, expected = stillframe.load(tmp_path / "run"), stillframe.load(tmp_path / "whole")
    assert_same(found["teacher"], expected["teacher"])
    assert "reference.0.weight" not in found["state_dict"]


def test_another_number_of_ranks_resumes_or_is_told_what_belongs_to_single_ranks(location, caplog):
    class Uneven(Model):
        def __init__(self, kind):
            super().__init__(kind)
            self.own = nn.Parameter(torch.tensor(float(torch.distributed.get_rank())), False)

    run = partial(fit, model=Uneven)
    expected, _ = forked(lambda: run(Checkpoint(location), max_steps=5), 2)

    def on_three():
        with pytest.raises(stillframe.MismatchError, match=r"skip=\['state_dict/own'\]"):
            run(Checkpoint(location))
        saving = partial(Checkpoint, location, skip=["state_dict/own"])
        own = {"own": torch.tensor(float(torch.distributed.get_rank()))}
        assert_same(run(saving(), max_steps=5, seed=1), (expected | own, None))
        assert run(saving(), max_steps=6)[1] == 5
        return caplog.text

    assert "2 ranks then and 3 now. So this epoch starts over" in forked(on_three, 3)


@long
def test_a_run_goes_from_lightnings_own_shards_and_from_ddp_to_fsdp(tmp_path):
    def job():
        expected, _ = fit(ModelCheckpoint(tmp_path, "own"), max_epochs=1)
        torch.distributed.barrier()
        saving = partial(Checkpoint, tmp_path / "run")
        trainer, module = trainer_with(saving(), max_epochs=2), Model()
        trainer.fit(module, ckpt_path=tmp_path / "own.ckpt")
        assert module.trained[0] == 4
        assert_same(whole(module.state_dict())["reference.0.bias"], expected["reference.0.bias"])

        saving = partial(Checkpoint, tmp_path / "ddp")
        trainer, module = trainer_with(saving(), strategy="ddp", max_epochs=1), Model()
        trainer.fit(module)
        expected = outcome(trainer, module)
        trainer, module = trainer_with(saving(), max_epochs=1), Model()
        trainer.fit(module)
        assert module.is_sharded
        assert_same(outcome(trainer, module), expected)

    assert forked(job, 2) is None


def test_a_script_with_two_fits_restarts_in_the_second(tmp_path):
    def script(name, *others):
        torch.manual_seed(0)
        trainer, module = trainer_with(Checkpoint(tmp_path / name, every=1), *others), Model()
        module.net[0].requires_grad_(False)
        trainer.fit_loop.max_epochs = 1
        trainer.fit(module)
        module.net.reshard()
        module.net[0].requires_grad_(True)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module)
        return outcome(trainer, module), module.trained[0]

    assert forked(lambda: script("run", Kill(tmp_path / "run", 6)), 2) == KILLED
    found, (expected, _) = forked(lambda: (script("run"), script("whole")), 2)
    assert_same(found, (expected, 6))
