"""What a save costs under DeepSpeed, on one rank: stillframe's, and the engine's own."""

import os
from collections.abc import Callable
from typing import Any

import deepspeed
import torch

from bench.harness.loop import Loop, Row
from bench.harness.options import Options
from bench.harness.progress import keep
from bench.harness.shapes import Shape
from bench.harness.workload import Workload
from bench.savers import Saver, join_group_of_one
from bench.savers.own import Stillframe


class _ZeroWorkload(Workload):
    """The weights are bf16, and ZeRO keeps their masters and moments in fp32."""

    def __init__(self, shape: Shape, stage: int, offloads: bool) -> None:
        super().__init__(shape)
        join_group_of_one("nccl" if self.gpu else "gloo")
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        config = {
            "train_micro_batch_size_per_gpu": shape.rows,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage},
        }
        if offloads:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
            config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-4}}
        self.engine, *_ = deepspeed.initialize(
            model=self.model, optimizer=None if offloads else self.optim, config=config
        )
        self.state = {"model": self.engine}

    def train_step(self, before_update: Callable[[], None] = lambda: None) -> float:
        tokens = torch.randint(self.model.config.vocab_size, self.batch, device=self.device)
        loss = self.engine(tokens, labels=tokens).loss
        self.engine.backward(loss)
        before_update()
        self.engine.step()
        return loss.item()


class _SaveCheckpoint(Saver):
    def save(self) -> None:
        self.workload.engine.save_checkpoint(self.directory)


def measure_zero(options: Options, stage: int, offloads: bool = False) -> list[Any]:
    workload = _ZeroWorkload(options.shape, stage, offloads)
    loop, setup = Loop(workload), f"ZeRO {stage}" + " with offload" * offloads
    warm, first = Row(f"stillframe under {setup}"), Row(f"stillframe under {setup}, first")
    own = Row(f"DeepSpeed's save_checkpoint under {setup}, no fsync")
    loop.saver = Stillframe(workload, options.directory / "snapshots")
    for row in [first] + [warm] * options.rounds:
        loop.save(row)
        keep([warm, first])
    loop.saver.stop()
    loop.saver = _SaveCheckpoint(workload, options.directory / "checkpoint")
    loop.save(own)  # One is enough to show a loss of many seconds.
    return [warm, first, own]
