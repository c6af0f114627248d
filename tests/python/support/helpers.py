import math
import subprocess
import sys
import textwrap
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from settings import COMMAND

import stillframe


def can_mount():
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    return subprocess.run(probe, capture_output=True).returncode == 0


needs_mounts = pytest.mark.skipif(not can_mount(), reason="mounting a file system needs root")


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    size = {1: torch.uint8, 2: torch.int16}.get(plain.element_size(), plain.dtype)
    return torch.empty(plain.shape, dtype=size).copy_(plain.view(size)).numpy().tobytes()


def assert_same(found, expected, path="value"):
    """Equal in type and bit for bit, all the way down."""
    assert type(found) is type(expected), path
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        same = bits(found) == bits(expected)
        assert same, path
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        same = found.tobytes() == expected.tobytes()
        assert same, path
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected), f"{path} keys")
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple, deque)):
        assert len(found) == len(expected), path
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_same(ours, theirs, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert found == expected or (math.isnan(found) and math.isnan(expected)), path
        assert math.copysign(1, found) == math.copysign(1, expected), path
    else:
        assert found == expected, path


def copy_of(state):
    """What stillframe.load() should return for this state as it is now."""
    if hasattr(state, "state_dict"):
        return copy_of(state.state_dict())
    if isinstance(state, torch.Tensor):
        return state.detach().clone()
    if isinstance(state, dict):
        return type(state)({key: copy_of(value) for key, value in state.items()})
    return type(state)(map(copy_of, state)) if isinstance(state, (list, tuple)) else state


class Job:
    """A small training run that uses buffers and random numbers."""

    def __init__(self, seed=0, width=16, device="cpu", optimizer=torch.optim.AdamW, **options):
        torch.manual_seed(seed)
        self.width, self.device = width, device
        self.model = torch.nn.Sequential(
            torch.nn.Linear(width, width),
            torch.nn.BatchNorm1d(width),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(width, width),
        ).to(device)
        self.optim = optimizer(self.model.parameters(), **({"lr": 0.01} | options))
        self.state = {"model": self.model, "optim": self.optim}

    def backward(self):
        self.optim.zero_grad()
        inputs = torch.randn(8, self.width, device=self.device)
        self.model(inputs.to(self.model[0].weight.dtype)).square().mean().backward()

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.optim.step()
        return self


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, status=0, **options):
    return run(python_command(code, *arguments), status, **options)


def stillframe_command(*arguments, status=0, prefix=(), **options):
    return run([*prefix, COMMAND, *map(str, arguments)], status, **options)


def run(command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def stored_file(location, step, kind):
    (path,) = Path(location).glob(f"step-{step:010d}.*.{kind}.sf")
    return path


def flip_bit(path, bit=0):
    with open(path, "r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def end_lease(location):
    """As if the job that has the run had been silent for long. It can go on."""
    (holder,) = Path(location).glob("holder-*")
    holder.unlink()


def steps_in(location):
    return [row["step"] for row in stillframe.snapshots(location)]
