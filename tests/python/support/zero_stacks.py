"""The jobs for Trainer and for Accelerate, under DeepSpeed."""

import os
from dataclasses import dataclass, field

from accelerate import Accelerator, DeepSpeedPlugin, DistributedType
from accelerate.state import PartialState
from finetuning import digest
from helpers import stillframe_command
from trainer_job import AcceleratedJob, TrainerJob
from transformers import training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from zero import OFFLOAD, import_deepspeed

SCHEDULED = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"},
    },
}


def allow_deepspeed(device):
    """Accelerate starts it only on accelerators, though it works on the CPU."""
    import_deepspeed(device)
    if device == "cpu":
        del os.environ["ACCELERATE_USE_CPU"]
        training_args.is_torch_bf16_gpu_available = lambda: True
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)


def config_of(stage, precision, zero, others):
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    gathers = {"stage3_gather_16bit_weights_on_model_save": True}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        precision: {"enabled": True},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20}
        | small
        | gathers
        | zero,
    } | others


@dataclass
class Setup:
    stage: int = 2
    precision: str = "bf16"
    zero: dict = field(default_factory=dict)
    others: dict = field(default_factory=dict)

    @property
    def config(self):
        config = config_of(self.stage, self.precision, self.zero, self.others)
        # The first steps overflow.
        config[self.precision] |= {"initial_scale_power": 18} if self.precision == "fp16" else {}
        return config


@dataclass
class ZeroTrainerJob(Setup, TrainerJob):
    def build(self, attached):
        allow_deepspeed(self.device)
        self.arguments |= {"warmup_steps": 3}
        self.arguments |= {"deepspeed": self.config, "use_cpu": False, self.precision: True}
        return super().build(attached)

    def saved_model(self, folder):
        unset_hf_deepspeed_config()  # Or it would be partitioned as it loads.
        return super().saved_model(folder)


@dataclass
class ZeroAcceleratedJob(Setup, AcceleratedJob):
    def accelerator(self):
        allow_deepspeed(self.device)
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(self.config))


CASES = {
    "trainer-2": (ZeroTrainerJob, {"stage": 2}),
    "trainer-3": (ZeroTrainerJob, {"stage": 3, "others": SCHEDULED}),
    "accelerate-3": (ZeroAcceleratedJob, {"stage": 3}),
    "trainer-1-fp16": (ZeroTrainerJob, {"stage": 1, "precision": "fp16", "others": SCHEDULED}),
    "trainer-2-offload": (ZeroTrainerJob, {"stage": 2, "zero": OFFLOAD}),
    "trainer-3-fp16": (ZeroTrainerJob, {"stage": 3, "precision": "fp16"}),
    "accelerate-1": (ZeroAcceleratedJob, {"stage": 1}),
    "accelerate-2-fp16": (ZeroAcceleratedJob, {"stage": 2, "precision": "fp16"}),
    "accelerate-3-offload": (ZeroAcceleratedJob, {"stage": 3, "zero": OFFLOAD}),
}


def check(directory, cases, device="cpu", kills=(5,)):
    if device == "cpu":
        import_deepspeed()  # The ranks are forked, and so need not.
    for case in cases:
        kind, setup = CASES[case]
        print(case, flush=True)
        job = kind(directory / case, device=device, **setup)
        found = job.assert_resumes_from(*kills)
        if "saved" in found:
            stillframe_command("export", job.location, f"{job.location}-export/", "--tag", "best")
            assert digest(job.saved_model(f"{job.location}-export")) == found["saved"]
