"""Jobs under a real DeepSpeed engine, on the ranks of on_ranks()."""

import gc
import os
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, run_python
from machines import ONE_GPU
from settings import ROOT, SUPPORT
from torch import nn

import stillframe
from ranks import on_ranks

FOLDER = ROOT / ".venv/deepspeed"
needs_deepspeed = pytest.mark.skipif(
    not (FOLDER.exists() or find_spec("deepspeed")), reason="`make .venv/deepspeed` installs it"
)
FORMATS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    # The first steps overflow, and the scale then rises and falls.
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 2}},
}


def import_deepspeed(device="cpu"):
    """Only in a process of its own, since transformers and Accelerate look for it."""
    sys.path.insert(0, str(FOLDER))
    os.environ["DS_ACCELERATOR"] = device
    os.environ["PATH"] = f"{FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}"
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # This spares a C++ build.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It is, if slowly.
    gc.freeze()  # DeepSpeed collects garbage many times at each start.
    return deepspeed


def in_a_new_process(code, directory, device="cpu"):
    """transformers looks for DeepSpeed as it is imported, and CUDA forbids forking once started."""
    start = "import pathlib, sys\nfrom zero import *\nhere = pathlib.Path(sys.argv[1])\n"
    path = os.pathsep.join([str(SUPPORT), str(FOLDER), *sys.path])
    settings = {"PYTHONPATH": path, "DS_ACCELERATOR": device} | (
        ONE_GPU if device == "cuda" else {}
    )
    settings["OMP_NUM_THREADS"] = "1"  # A fork of a process with OpenMP's threads would hang.
    run_python(start + code, directory, env=os.environ | settings)


def on_zero_ranks(count, main, device="cpu"):
    def with_deepspeed(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(count))
        import_deepspeed(device)
        return main(rank)

    return on_ranks(count, with_deepspeed, "gloo" if device == "cpu" else "nccl")


def config_of(stage, precision="bf16", zero=(), **others):
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 300}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20}
        | small
        | dict(zero),
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_num_steps": 9, "warmup_min_lr": 1e-3, "warmup_max_lr": 0.02},
        },
        **FORMATS[precision],
        **others,
    }


class Net(nn.Module):
    """Its sizes divide by no number of ranks. It has a tie, a frozen layer and a scalar."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 7)
        self.convolve = nn.Conv1d(7, 11, 3)
        self.frozen = nn.Linear(11, 13).requires_grad_(False)
        self.back = nn.Linear(13, 7)
        self.head = nn.Linear(7, 37, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.convolve(self.embed(tokens).mT).mT.tanh()
        hidden = self.back(nn.functional.dropout(self.frozen(hidden), 0.1, self.training))
        logits = self.head(hidden * self.gain).float()
        return nn.functional.cross_entropy(logits.mT, tokens[:, 2:])


def adamw(parameters, lr=0.01):
    groups = [[p for p in parameters if (p.ndim > 1) == decays] for decays in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr)


class ZeroJob:
    def __init__(self, config, seed=0, optimizer=adamw):
        """With no `optimizer`, the config names one."""
        torch.manual_seed(seed)
        self.model = Net()
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.client = optimizer and optimizer(trained)
        self.engine, self.optim, _, self.sched = sys.modules["deepspeed"].initialize(
            model=self.model, model_parameters=trained, optimizer=self.client, config=config
        )
        self.state = {"model": self.engine}
        torch.manual_seed(seed + 1 + dist.get_rank())

    def take_batch(self):
        self.engine.backward(self.engine(torch.randint(37, (4, 6), device=self.engine.device)))
        self.engine.step()

    def train(self, steps=1):
        for _ in range(steps * self.engine.gradient_accumulation_steps()):
            self.take_batch()
        return self

    def weights(self):
        """As DeepSpeed itself gathers them."""
        with sys.modules["deepspeed"].zero.GatheredParameters(list(self.model.parameters())):
            return {name: value.cpu().clone() for name, value in self.model.state_dict().items()}

    def optimizer_state(self, keys=("exp_avg", "exp_avg_sq")):
        tools = sys.modules["deepspeed"].utils
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        found = {"masters": {n: tools.safe_get_full_fp32_param(p) for n, p in trained.items()}}
        for key in keys:
            found[key] = {
                n: tools.safe_get_full_optimizer_state(p, key) for n, p in trained.items()
            }
        return {key: {n: t.cpu().clone() for n, t in of.items()} for key, of in found.items()}

    def outcome(self):
        engine = self.engine
        counts = engine.global_steps, engine.global_samples, engine.skipped_steps
        scale = engine._get_optimizer_loss_scale()
        # The weights are rounded, and would hide a small error in their masters.
        inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
        masters = [master.detach().cpu().clone() for master in inner.state]
        return self.weights(), masters, counts, engine.get_lr(), scale


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
REORDERED = {"round_robin_gradients": True, "parameter_alignment": True}
ADAM = {"type": "AdamW", "params": {"lr": 0.01}}  # DeepSpeed's own, which it compiles
MUON = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
SETUPS = {
    "1-fp16": config_of(1, "fp16"),
    "2-bf16": config_of(2),
    "3-bf16": config_of(3),
    "3-fp16": config_of(3, "fp16"),
    "2-offload": config_of(2, zero=OFFLOAD),
    "3-offload": config_of(3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}),
}
RARER_SETUPS = {
    "0-fp32": config_of(0, "fp32", gradient_clipping=0),
    "0-bf16": config_of(0),
    "0-fp16": config_of(0, "fp16"),
    "1-bf16": config_of(1),
    "1-fp32-gradients": config_of(1, data_types={"grad_accum_dtype": "fp32"}),
    "2-fp16": config_of(2, "fp16"),
    "2-fp16-offload": config_of(2, "fp16", OFFLOAD),
    "2-fp32-reordered": config_of(2, "fp32", REORDERED),
    "2-autocast": config_of(2, "fp32", torch_autocast={"enabled": True, "dtype": "float16"}),
    "2-muon": config_of(2, zero={"reduce_scatter": False}, optimizer=MUON),
    "3-muon": config_of(3, zero={"reduce_scatter": False}, optimizer=MUON),
    "3-fp32": config_of(3, "fp32"),
    "3-partly-fp32": config_of(3, data_types={"keep_in_fp32_modules": ["gain"]}),
    "3-secondary": config_of(3, zero={"zero_hpz_partition_size": 2}),
}
COMPILED_SETUPS = {
    "2-cpu-adam": config_of(2, zero=OFFLOAD, optimizer=ADAM),
    "3-cpu-adam": config_of(3, zero=OFFLOAD, optimizer=ADAM),
}
FUSED_SETUPS = {
    "0-fused-adam": config_of(0, "fp16", optimizer=ADAM),
    "2-fused-adam": config_of(2, optimizer=ADAM),
    "3-fused-adam": config_of(3, optimizer=ADAM),
}


def job_of(config, seed=0):
    return ZeroJob(config, seed, None if "optimizer" in config else adamw)


def train_in(location, job, steps, **options):
    with stillframe.Checkpointer(location, job.state, **{"every": 4} | options) as ckpt:
        for step in range(ckpt.restore() + 1, steps + 1):
            job.train()
            ckpt.step(step)
        job.weights()  # As an evaluation does, this gathers what ZeRO 3 has partitioned.
        assert ckpt.stats()["dropped"] == 0
    return job


def assert_resumes(location, config, build=job_of):
    """From the last step, which close() stores, and again after going back to an earlier one."""
    unbroken = train_in(location, build(config, 0), 13)
    saved = unbroken.weights()
    expected = unbroken.train(4).outcome()
    resumed = build(config, 7)
    with stillframe.Checkpointer(location, resumed.state, every=100) as ckpt:
        assert ckpt.restore() == 13
        assert_same(resumed.train(4).outcome(), expected, location.name)
        assert ckpt.restore(12) == 12
        assert_same(resumed.train(5).outcome(), expected, location.name)
    assert_same(dict(stillframe.load(location, 13, keys=["model"], device="cpu")["model"]), saved)
    return expected


def assert_resumes_after_a_kill(location, config, device="cpu"):
    def killed(rank):
        job = job_of(config)
        ckpt = stillframe.Checkpointer(location, job.state, every=2)
        for step in range(ckpt.restore() + 1, 7):
            job.train()
            ckpt.step(step)
        os.kill(os.getpid(), 9)

    def resumed(rank):
        assert stillframe.snapshots(location)[-1].step in (2, 4, 6)
        found = train_in(location, job_of(config, 7), 9).outcome()
        assert_same(found, job_of(config).train(9).outcome())

    with pytest.raises(FileNotFoundError):  # No rank has left a result.
        on_zero_ranks(2, killed, device)
    on_zero_ranks(2, resumed, device)
