"""The codec beside plain zstd and ZipNN, on pretrained weights and real optimizer state."""

import ctypes
import importlib.util
import multiprocessing
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from bench.harness.drivers import ROOT, build_driver

GPT2 = "openai-community/gpt2"
OTHERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": torch.bfloat16,
    "google/vit-base-patch16-224": torch.float32,
}
ADAM_STEPS, TOKENS_PER_STEP = 5, 128
ZSTD_LEVEL = 1
ZIPNN_SETTINGS = ((2**20, 2**18), (2**20, 2**17), (2**30, 2**18))  # bytes per call, and per block
MALLOC_OPTIONS = {-1: -1, -2: 2**27, -4: 0}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX

Round = tuple[float, ...]  # bytes stored, and CPU seconds to pack and to unpack


@dataclass
class Timing:
    data: str
    codec: str
    ratio: float
    pack: list[float]  # bytes a second
    unpack: list[float]


def _datasets() -> Iterator[tuple[str, list[torch.Tensor]]]:
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    weights = [weight.detach() for weight in model.parameters()]
    yield "GPT-2", [weight.bfloat16() for weight in weights]
    yield "GPT-2", weights
    yield "GPT-2", [weight.half() for weight in weights]
    yield "GPT-2 rounded to bfloat16", [weight.bfloat16().float() for weight in weights]

    torch.manual_seed(0)
    text = (ROOT / "README.md").read_text()
    tokens = AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    optim = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for batch in tokens.split(TOKENS_PER_STEP, dim=1)[:ADAM_STEPS]:
        model(batch, labels=batch).loss.backward()
        optim.step()
        optim.zero_grad()
    for moment in ("exp_avg", "exp_avg_sq"):
        yield f"GPT-2's Adam {moment}", [state[moment] for state in optim.state.values()]

    for name, dtype in OTHERS.items():
        other = AutoModel.from_pretrained(name, dtype=dtype)
        yield name.split("/")[1], [weight.detach() for weight in other.parameters()]


def _write(tensors: list[torch.Tensor], path: Path) -> None:
    with path.open("wb") as file:
        for tensor in tensors:
            file.write(struct.pack("Q", tensor.nbytes))
            file.write(tensor.flatten().view(torch.uint8).numpy())


def _read(path: Path, piece_bytes: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while header := file.read(8):
            (size,) = struct.unpack("Q", header)
            for at in range(0, size, piece_bytes):
                yield file.read(min(piece_bytes, size - at))


def _run_driver(*command: object) -> list[Round]:
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    return [tuple(map(float, line.split())) for line in lines]


def _zipnn_round(path: Path, dtype: str, setting: tuple[int, int]) -> Round:
    from zipnn import ZipNN

    call_bytes, block_bytes = setting
    codec = ZipNN(bytearray_dtype=dtype, threads=1, compression_chunk=block_bytes)
    # It changes its input, and works on a thread of its own: hence the process's clock.
    pieces = list(_read(path, call_bytes))
    start = time.process_time()
    packed = [codec.compress(piece) for piece in pieces]
    middle = time.process_time()
    back = [codec.decompress(piece) for piece in packed]
    end = time.process_time()
    if any(bytes(a) != b for a, b in zip(back, _read(path, call_bytes), strict=True)):
        raise RuntimeError("ZipNN gave other bytes back")
    return sum(map(len, packed)), middle - start, end - middle


def _zipnn_at_its_best(path: Path, dtype: str, rounds: int) -> list[Round]:
    # ZipNN allocates its results. The driver pays for no page faults, so malloc keeps its pages.
    for option, value in MALLOC_OPTIONS.items():
        ctypes.CDLL(None).mallopt(option, value)
    _zipnn_round(path, dtype, ZIPNN_SETTINGS[0])
    best = min(ZIPNN_SETTINGS, key=lambda setting: sum(_zipnn_round(path, dtype, setting)[1:]))
    return [_zipnn_round(path, dtype, best) for _ in range(rounds)]


def _run_zipnn(path: Path, dtype: str, rounds: int) -> list[Round]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_zipnn_at_its_best, path, dtype, rounds).result()


def measure_codec(directory: Path, rounds: int) -> Iterator[Timing]:
    try:
        for name in (GPT2, *OTHERS):
            hf_hub_download(name, "model.safetensors")
    except OSError as error:
        print(f"The part `codec` is left out: it cannot get {name}: {error}", file=sys.stderr)
        return
    driver, path = build_driver("codec_driver", directory), directory / "tensors"
    with_zipnn = importlib.util.find_spec("zipnn") is not None
    if not with_zipnn:
        print("ZipNN is left out: it is not installed. Run: pip install zipnn", file=sys.stderr)
    for name, tensors in _datasets():
        dtype = str(tensors[0].dtype).removeprefix("torch.")
        size = sum(tensor.nbytes for tensor in tensors)
        _write(tensors, path)
        results = {
            "stillframe": _run_driver(driver, path, dtype, rounds),
            f"zstd -{ZSTD_LEVEL}": _run_driver(driver, path, dtype, rounds, ZSTD_LEVEL),
        }
        if with_zipnn:
            results["ZipNN"] = _run_zipnn(path, dtype, rounds)
        path.unlink()
        for codec, found in results.items():
            stored, *times = zip(*found, strict=True)
            pack, unpack = ([size / seconds for seconds in column] for column in times)
            yield Timing(f"{name}, {dtype}", codec, stored[0] / size, pack, unpack)
