"""One rank of a job whose rank 1 kills itself once, in a given stack. It uses gloo without a GPU.

nccl_job.py ddp|fsdp|trainer|lightning|lightning-fsdp DIRECTORY KILL_AT
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import stillframe
from ranks import RankJob

stack, directory, kill_at = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
rank, on_gpu, STEPS = int(os.environ["RANK"]), torch.cuda.is_available(), 24
torch.use_deterministic_algorithms(True)


def note(step):
    if rank == 1 and step == kill_at and not (directory / "killed").exists():
        (directory / "killed").touch()
        if "WITH_ITS_MACHINE" in os.environ:
            time.sleep(2)  # These steps are much quicker than a copy.
            os.kill(int(os.environ["STILLFRAME_RUN"].partition(":")[0]), 9)
        os.kill(os.getpid(), 9)
    with open(directory / f"steps-{rank}", "a") as steps:
        print(step, file=steps)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)
    return torch.nn.Sequential(*layers), torch.randn(80, 64)


def in_a_plain_loop():
    dist.init_process_group("nccl" if on_gpu else "gloo")
    job = RankJob(stack, width=512, device="cuda" if on_gpu else "cpu")
    with stillframe.Checkpointer(directory / "run", job.state, every=5) as ckpt:
        for step in range(ckpt.restore() + 1, STEPS + 1):
            job.train()
            ckpt.step(step)
            note(step)
    return job.own()


def under_trainer():
    import transformers

    from stillframe.transformers import attach

    class Model(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, rows):
            return {"loss": self.layers(rows).square().mean()}

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **others):
            note(state.global_step)

    layers, rows = network()
    arguments = transformers.TrainingArguments(
        directory / "output",
        max_steps=STEPS,
        per_device_train_batch_size=4,
        save_steps=5,
        use_cpu=not on_gpu,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        Model(layers),
        arguments,
        train_dataset=[{"rows": row} for row in rows],
        callbacks=[Noting()],
    )
    attach(trainer, directory / "run")
    trainer.train()
    return layers.state_dict()


def under_lightning():
    import pytorch_lightning as lightning
    from torch.distributed.fsdp import fully_shard

    from stillframe.lightning import Checkpoint

    class Module(lightning.LightningModule):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def configure_model(self):
            if is_sharded:
                for part in (self.layers[0], self.layers):
                    fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, rows):
            return self.layers(rows).square().mean()

        def on_train_batch_end(self, *others):
            note(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    layers, rows = network()
    is_sharded = stack == "lightning-fsdp"
    trainer = lightning.Trainer(
        max_steps=STEPS,
        strategy=lightning.strategies.ModelParallelStrategy(2, 1) if is_sharded else "ddp",
        devices=1,
        num_nodes=2,
        logger=False,
        enable_progress_bar=False,
        callbacks=[Checkpoint(directory / "run", every=5)],
    )
    trainer.fit(Module(layers), torch.utils.data.DataLoader(rows, 4, shuffle=True))
    return {name: t.to_local() if is_sharded else t for name, t in layers.state_dict().items()}


frameworks = {"trainer": under_trainer, "lightning": under_lightning}
held = frameworks.get(stack.partition("-")[0], in_a_plain_loop)()
assert dist.get_backend() == ("nccl" if on_gpu else "gloo") and dist.get_world_size() == 2
bits = b"".join(tensor.cpu().numpy().tobytes() for tensor in held.values())
(directory / f"bits-{rank}").write_text(hashlib.sha256(bits).hexdigest())
dist.destroy_process_group()
