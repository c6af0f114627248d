"""Jobs under a real DeepSpeed engine, on the ranks of on_ranks()."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from settings import ROOT
from torch import nn

FOLDER = ROOT / ".venv/deepspeed"
needs_deepspeed = pytest.mark.skipif(
    not (FOLDER.exists() or os.environ.get("STILLFRAME_TEST_HAS_DEEPSPEED")),
    reason="`make .venv/deepspeed` installs DeepSpeed",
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
    # It collects garbage and asks for the memory in use at each stage of a start.
    deepspeed.runtime.utils.gc = type("Idle", (), {"collect": staticmethod(int)})
    return deepspeed


def place_in_environment():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))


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
        place_in_environment()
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
            found[key] = {n: tools.safe_get_full_optimizer_state(p, key) for n, p in trained.items()}
        return {key: {n: t.cpu().clone() for n, t in of.items()} for key, of in found.items()}

    def outcome(self):
        engine = self.engine
        counts = engine.global_steps, engine.global_samples, engine.skipped_steps
        return self.weights(), counts, engine.get_lr(), engine._get_optimizer_loss_scale()
