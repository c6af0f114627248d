"""Fine-tuning jobs for Trainer and Accelerate, each in a forked process that can be killed."""

import datetime
import gc
import hashlib
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch._dynamo  # or each job would, at its first optimizer step
import transformers
from accelerate.state import AcceleratorState
from helpers import bits, steps_in
from machines import ONE_GPU
from settings import LONG, ROOT
from torch.distributed.tensor import DTensor
from transformers import AutoTokenizer, ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

from ranks import renew_thread_pool

PRETRAINED = "distilbert/distilgpt2"
KILLED = -signal.SIGKILL


def gpt2(pretrained=False):
    """With dropout on."""
    transformers.set_seed(0)
    if pretrained:
        return GPT2LMHeadModel.from_pretrained(PRETRAINED).train()
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16, "vocab_size": 384}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def samples(count, pretrained=False):
    if pretrained:
        text = (ROOT / "docs/architecture.md").read_text()[:4000]
        tokens = AutoTokenizer.from_pretrained(PRETRAINED, model_max_length=4000)(text).input_ids
        rows = torch.tensor(tokens[: count * 16]).view(count, 16)
    else:
        rows = torch.randint(64, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def collate_at_random(rows):
    """As masked language modelling does, it draws from the global generator."""
    batch = torch.utils.data.default_collate(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)}


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and shuffles itself."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[at] for at in torch.randperm(len(self.rows)))


def overflow_at(step, accelerator, model, steps_done):
    """Gives the CPU a gradient scaler, and one step that it has to skip."""
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    weight.register_hook(lambda grad: grad * torch.inf if steps_done() + 1 == step else grad)


def digest(model, optimizer=None):
    found = hashlib.sha256()
    states = optimizer.state.values() if optimizer else ()
    for tensor in (*model.state_dict().values(), *(s[k] for s in states for k in sorted(s))):
        found.update(bits(tensor.to_local() if isinstance(tensor, DTensor) else tensor))
    return found.hexdigest()


def _end_workers():
    """Or they would hold the job's pipes for seconds after it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()


def _meet_other_ranks():
    """Not through gloo, which may fail a rank whose peer has left just before."""
    if torch.distributed.is_initialized():
        store = torch.distributed.distributed_c10d._get_default_store()
        store.set(f"left {torch.distributed.get_rank()}", "")
        ranks = range(torch.distributed.get_world_size())
        store.wait([f"left {rank}" for rank in ranks], datetime.timedelta(seconds=100))


def die_once_durable(location, step):
    deadline = time.monotonic() + 100
    while step not in steps_in(location):
        assert time.monotonic() < deadline, f"step {step} never became durable"
        time.sleep(0.005)
    _end_workers()
    _meet_other_ranks()
    os.kill(os.getpid(), signal.SIGKILL)


def _live(job, rank, ranks, directory, device):
    gc.freeze()  # Accelerate collects at each start, which takes longer than these jobs
    renew_thread_pool()
    # Saving a model in the test's own process leaves Accelerate set up for a single rank.
    AcceleratorState._reset_state(reset_partial_state=True)
    on_gpu = device == "cuda"
    os.environ.update(ONE_GPU if on_gpu else {"ACCELERATE_USE_CPU": "true"})
    try:
        if on_gpu:
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.cuda.set_device(0)
        if ranks > 1:
            places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            places |= {"LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1, "MASTER_ADDR": "127.0.0.1"}
            if on_gpu:  # NCCL lets ranks share a GPU only if each seems to have its own machine.
                places |= {"NCCL_HOSTID": f"rank-{rank}", "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            os.environ.update({name: str(value) for name, value in places.items()})
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = torch.distributed.FileStore(f"{directory}/store", ranks)
            backend = "nccl" if on_gpu else "gloo"
            torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
        result = True, job()
        _meet_other_ranks()
    except SystemExit as ending:
        _meet_other_ranks()
        os._exit(ending.code)
    except BaseException:
        result = False, traceback.format_exc()
    _end_workers()
    Path(directory, str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)


def example_command(tmp_path, name, folder):
    """For a script in examples/, with a small model and text."""
    model, text = tmp_path / "pretrained", tmp_path / "text"
    if not model.exists():
        gpt2().save_pretrained(model)
        ByT5Tokenizer().save_pretrained(model)
        text.write_text((ROOT / "docs/architecture.md").read_text()[:200])
    options = ["--model", model, "--length", 8]
    return [str(word) for word in (ROOT / "examples" / name, text, tmp_path / folder, *options)]


def forked_example(command):
    def job():
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")

    assert forked(job) is None


def forked(job, ranks=1, device="cpu"):
    """What job() returns on rank 0, or the exit status of ranks that all end otherwise.

    CUDA does not survive a fork, so a job for the GPU is pickled and starts in a new interpreter.
    """
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    with tempfile.TemporaryDirectory() as directory:
        processes = [
            context.Process(target=_live, args=[job, rank, ranks, directory, device])
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(800 if LONG else 150)
            process.kill()
        statuses = {process.exitcode for process in processes}
        results = [pickle.loads(path.read_bytes()) for path in sorted(Path(directory).glob("?"))]
    assert all(passed for passed, _ in results), "\n".join(str(r) for ok, r in results if not ok)
    assert len(statuses) == 1, statuses
    assert None not in statuses, "the job hangs"
    return statuses.pop() or results[0][1]
